#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <string_view>

namespace pptrain {

inline bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
inline size_t character_length(char first_byte) {
  return std::max(1, std::countl_one(static_cast<uint8_t>(first_byte)));
}

struct Character {
  int32_t code;
  size_t length;  ///< 0 if the bytes are not UTF-8
};

inline Character first_character(std::string_view text) {
  int32_t code = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return {code, length > 0 ? static_cast<size_t>(length) : 0};
}

inline void append_character(int32_t code, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
}

}  // namespace pptrain
