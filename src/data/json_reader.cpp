#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/text/unicode.hpp"
#include "record_reader.hpp"

namespace pptrain {
namespace {

constexpr std::string_view json_spaces = " \t\r\n";

/// Follows brackets and quotes to find where a value ends. Whether it is JSON is for the parser to say.
class ValueScanner {
 public:
  enum class Verdict : uint8_t { inside, ends_before, ends_here, open_quote };

  Verdict take(char letter) {
    if (quoted_) {
      if (letter == '\n') return Verdict::open_quote;
      quoted_ = escaped_ || letter != '"';
      escaped_ = !escaped_ && letter == '\\';
    } else if (letter == '"') {
      quoted_ = true;
    } else if (letter == '{' || letter == '[') {
      ++depth_;
    } else if (depth_ == 0) {
      if (letter == ',' || letter == ']' || letter == '\n') return Verdict::ends_before;
    } else if ((letter == '}' || letter == ']') && --depth_ == 0) {
      return Verdict::ends_here;
    }
    return Verdict::inside;
  }

 private:
  int64_t depth_ = 0;
  bool quoted_ = false;
  bool escaped_ = false;
};

/// Reads JSON Lines by their line ends, so that a broken line spoils no other. Arrays, and objects that are spread
/// over lines, are read by their brackets.
class JsonReader final : public RecordReader {
 public:
  explicit JsonReader(ByteStream stream) : stream_(std::move(stream)) {
    skip_any_of(json_spaces);
    is_array_ = stream_.window().starts_with('[');
    by_lines_ = !is_array_ && !starts_spread_out();
  }

  std::optional<Record> next() override {
    by_lines_ ? skip_any_of(json_spaces) : skip_to_value();
    Record record{Record::Kind::json, {}, ++records_, stream_.line()};
    if (stream_.window().empty()) {
      if (in_array_) refuse_record(stream_.path(), record, "the file ends before its array does. Copy it again");
      return std::nullopt;
    }
    const Extent extent = by_lines_ ? line_extent() : value_extent();
    if (!extent.fault.empty()) refuse_record(stream_.path(), record, extent.fault);
    record.body = stream_.window().substr(0, extent.length);
    stream_.consume(extent.length);
    return record;
  }

  int64_t bytes_read() const override { return stream_.file().position(); }
  std::string type_name() const override { return by_lines_ ? "JSON Lines" : is_array_ ? "JSON array" : "JSON"; }

 private:
  struct Extent {
    size_t length = 0;
    std::string fault{};
  };

  static Extent too_long() {
    return {0,
            fmt::format("it is longer than {}. Give each example a record of its own", format_bytes(largest_record))};
  }

  /// Files that were joined have a byte-order mark at each joint.
  void skip_any_of(std::string_view letters) {
    do {
      stream_.consume(stream_.window().find_first_not_of(letters));
    } while (stream_.skip(byte_order_mark) ||
             (!stream_.window().empty() && letters.find(stream_.window().front()) != std::string_view::npos));
  }

  void skip_to_value() {
    for (skip_any_of(" \t\r\n,"); stream_.skip(in_array_ ? "]" : "["); skip_any_of(" \t\r\n,")) in_array_ = !in_array_;
  }

  Extent line_extent() {
    size_t searched = 0;
    do {
      const size_t end = stream_.window().find('\n', searched);
      searched = std::min(end, stream_.window().size());
      if (searched > largest_record) return too_long();
      if (end != std::string_view::npos) break;
    } while (stream_.grow());
    return {searched};
  }

  Extent value_extent() {
    using Verdict = ValueScanner::Verdict;
    ValueScanner scanner;
    size_t at = 0;
    do {
      for (const std::string_view window = stream_.window(); at < window.size(); ++at) {
        if (at == largest_record) return too_long();
        const Verdict verdict = scanner.take(window[at]);
        if (verdict == Verdict::inside) continue;
        if (verdict != Verdict::open_quote) return {verdict == Verdict::ends_here || at == 0 ? at + 1 : at};
        return {
            0, R"(it is not JSON: a line ends inside quotes. In a string, write \n for a line end and \" for a quote)"};
      }
    } while (stream_.grow());
    return {0, "the file ends inside it. Close its brackets, or copy the file again"};
  }

  /// Whether the first record takes more than its line, or shares the line with the next.
  bool starts_spread_out() {
    if (!stream_.window().starts_with('{')) return false;
    const size_t length = value_extent().length;
    stream_.grow();
    const std::string_view window = stream_.window();
    const size_t next = window.find_first_not_of(" \t\r", length == 0 ? 1 : length);
    if (length == 0) return next < window.size() && window[next] == '\n';
    return window.find('\n') < length || (next < window.size() && (window[next] == ',' || window[next] == '{'));
  }

  ByteStream stream_;
  bool is_array_ = false;
  bool by_lines_ = false;
  bool in_array_ = false;
  int64_t records_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> open_json(ByteStream stream) { return std::make_unique<JsonReader>(std::move(stream)); }

}  // namespace pptrain
