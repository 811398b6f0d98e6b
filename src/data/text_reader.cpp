#include <utility>

#include "pptrain/text/unicode.hpp"
#include "record_reader.hpp"

namespace pptrain {
namespace {

constexpr size_t longest_passage = 128 * kibibyte;

bool is_plain_letter(char byte) { return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z'); }
bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xc0U) == 0x80; }
bool is_visible(char byte) { return static_cast<uint8_t>(byte) > ' '; }

/// Where tokenizers split anyway, so that the passages get the tokens that the whole would: before a single space
/// between words or, in text that has none, after a single line end. `text` is longer than a passage.
size_t end_of_passage(std::string_view text) {
  const auto last = [&](const auto& suits) {
    size_t at = longest_passage - 1;
    while (at > 2 && !suits(at)) --at;
    return at > 2 ? at : 0;
  };
  const auto is_wide = [&](size_t at) { return static_cast<uint8_t>(text[at]) >= 0x80; };
  if (const size_t end = last([&](size_t at) {
        return text[at] == ' ' && is_plain_letter(text[at - 1]) && is_plain_letter(text[at + 1]);
      })) {
    return end;
  }
  if (const size_t end =
          last([&](size_t at) { return text[at] == ' ' && is_visible(text[at - 1]) && is_visible(text[at + 1]); })) {
    return end;
  }
  if (const size_t end = last([&](size_t at) {
        return text[at - 1] == '\n' && is_visible(text[at - (text[at - 2] == '\r' ? 3 : 2)]) &&
               (is_plain_letter(text[at]) || is_wide(at));
      })) {
    return end;
  }
  const size_t end = last([&](size_t at) { return !is_continuation(text[at]) && text[at - 1] != '\r'; });
  return end > 0 ? end : longest_passage;
}

std::string with_unix_line_ends(std::string_view text) {
  std::string result;
  for (size_t end = 0; (end = text.find('\r')) != std::string_view::npos;) {
    result.append(text.substr(0, end)) += '\n';
    text.remove_prefix(end + (text.substr(end).starts_with("\r\n") ? 2 : 1));
  }
  return result.append(text);
}

/// The whole file is one record, and comes in passages.
class TextReader final : public RecordReader {
 public:
  explicit TextReader(ByteStream stream) : stream_(std::move(stream)) {}

  std::optional<Record> next() override {
    while (stream_.window().size() <= longest_passage && stream_.grow()) {
    }
    const std::string_view window = stream_.window();
    if (window.empty() || broken_) return std::nullopt;
    const bool ends = window.size() <= longest_passage;
    const std::string_view passage = ends ? window : window.substr(0, end_of_passage(window));
    const size_t valid = valid_utf8_length(passage);
    stream_.consume(valid);
    broken_ = valid < passage.size();
    if (broken_) return Record{Record::Kind::fault, "it is not UTF-8. Save the file so", 1, stream_.line()};
    return Record{Record::Kind::text, with_unix_line_ends(passage), 1, 1, {std::exchange(starts_, false), ends}};
  }

  int64_t bytes_read() const override { return stream_.file().position(); }
  std::string type_name() const override { return "text"; }

 private:
  ByteStream stream_;
  bool starts_ = true;
  bool broken_ = false;
};

}  // namespace

std::unique_ptr<RecordReader> open_text(ByteStream stream) { return std::make_unique<TextReader>(std::move(stream)); }

}  // namespace pptrain
