#pragma once

#include <string>
#include <string_view>

namespace pptrain {

inline constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";

/// How many bytes at the start of `text` are UTF-8.
size_t valid_utf8_length(std::string_view text);
inline bool is_utf8(std::string_view text) { return valid_utf8_length(text) == text.size(); }
/// With U+FFFD for each broken character, as Rust and Python put it.
std::string as_valid_utf8(std::string_view bytes);
/// With escapes for what a terminal would obey or hide, such as ESC. `kept` lists control characters that may stay.
std::string printable(std::string_view text, std::string_view kept = "");

}  // namespace pptrain
