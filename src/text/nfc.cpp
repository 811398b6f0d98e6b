#include "nfc.hpp"

#include <vector>

#include "characters.hpp"

namespace pptrain {
namespace {

/// Hugging Face's tokenizers have the tables of Unicode 9, so they leave these later marks and compositions alone.
/// U+11A7 is here because utf8proc 2.8 swallows it after a Hangul syllable.
constexpr auto left_alone = std::to_array<std::pair<int32_t, int32_t>>(
    {{0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},
     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},   {0x1715, 0x1715},   {0x1ABF, 0x1AFF},
     {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
     {0x1145E, 0x1145E}, {0x11800, 0x11BFF}, {0x11D00, 0x11FFF}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E7FF}});

bool is_left_alone(int32_t code) {
  const auto* range = std::ranges::lower_bound(left_alone, code, {}, &std::pair<int32_t, int32_t>::second);
  return range != left_alone.end() && range->first <= code;
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// utf8proc_map would do, but it sorts marks in quadratic time.
std::string composed(std::string_view text) {
  std::vector<int32_t> codes;
  while (!text.empty()) {
    const auto [code, length] = first_character(text);
    std::array<int32_t, 8> parts{};
    const auto count = utf8proc_decompose_char(code, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(length);
  }
  for (auto at = codes.begin(); at != codes.end();) {
    const auto end = std::find_if(at + 1, codes.end(), [](int32_t code) { return combining_class(code) == 0; });
    if (end - at > 1) std::ranges::stable_sort(at, end, {}, combining_class);
    at = end;
  }
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  std::string result;
  for (const int32_t code : codes) append_character(code, result);
  return result;
}

/// What is unchanged at either end keeps its marks.
void add_composed(const Piece& run, Rewritten& result) {
  const std::string text = composed(run.text);
  const size_t start = std::ranges::mismatch(text, run.text).in1 - text.begin();
  const size_t end =
      std::mismatch(text.rbegin(), text.rend() - start, run.text.rbegin(), run.text.rend() - start).first -
      text.rbegin();
  result.copy(run.part(0, start));
  result.insert(std::string_view(text).substr(start, text.size() - start - end),
                run.part(start, run.text.size() - end).marked());
  result.copy(run.part(run.text.size() - end, run.text.size()));
}

size_t end_of_run(std::string_view text, size_t at) {
  while (at < text.size() && !is_ascii(text[at])) {
    const auto [code, length] = first_character(text.substr(at));
    if (is_left_alone(code)) break;
    at += length;
  }
  return at;
}

}  // namespace

// Nothing composes with an ASCII character after it, so only the runs between those need work.
void compose_characters(const Piece& piece, const PieceSink& next) {
  const std::string_view text = piece.text;
  Rewritten result;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t end = end_of_run(text, at);
    if (end == at) {
      at += character_length(text[at]);
      continue;
    }
    const size_t begin = at > 0 && is_ascii(text[at - 1]) ? at - 1 : at;
    result.copy(piece.part(done, begin));
    add_composed(piece.part(begin, end), result);
    at = done = end;
  }
  if (done == 0) return next(piece);
  result.copy(piece.part(done, text.size()));
  next(result.in_place_of(piece));
}

}  // namespace pptrain
