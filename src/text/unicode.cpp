#include "pptrain/text/unicode.hpp"

#include <fmt/format.h>

#include "characters.hpp"

namespace pptrain {
namespace {

/// The longest start of a character that further bytes could have completed, or else one byte.
size_t broken_length(std::string_view bytes) {
  size_t length = 1;
  while (length < bytes.size() &&
         first_character(std::string(bytes.substr(0, length + 1)) + "\x80\x80").length > length + 1) {
    ++length;
  }
  return length;
}

bool steers_terminals(int32_t code) {
  const bool reorders = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return reorders || utf8proc_category(code) == UTF8PROC_CATEGORY_CC;
}

}  // namespace

size_t valid_utf8_length(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const size_t length = is_ascii(text[at]) ? 1 : first_character(text.substr(at)).length;
    if (length == 0) break;
    at += length;
  }
  return at;
}

std::string as_valid_utf8(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = valid_utf8_length(bytes);
    text += bytes.substr(0, valid);
    if (valid == bytes.size()) return text;
    text += "\ufffd";
    bytes.remove_prefix(valid + broken_length(bytes.substr(valid)));
  }
}

std::string printable(std::string_view text, std::string_view kept) {
  const std::string valid = as_valid_utf8(text);
  std::string shown;
  for (std::string_view rest = valid; !rest.empty();) {
    const auto [code, length] = first_character(rest);
    if (!steers_terminals(code) || kept.find(rest.front()) != std::string_view::npos) {
      shown += rest.substr(0, length);
    } else {
      shown += fmt::format("\\u{:04x}", code);
    }
    rest.remove_prefix(length);
  }
  return shown;
}

}  // namespace pptrain
