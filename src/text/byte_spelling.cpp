#include "byte_spelling.hpp"

#include "characters.hpp"

namespace pptrain {
namespace {

/// GPT-2's spelling: printable Latin-1 bytes stand for themselves, the others take the characters from U+0100 on.
constexpr auto byte_of_character = [] {
  std::array<std::optional<char>, 512> bytes;
  size_t next_spare = 256;
  for (size_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    bytes[visible ? byte : next_spare++] = std::optional(static_cast<char>(byte));
  }
  return bytes;
}();

}  // namespace

std::optional<std::string> spelled_bytes(std::string_view token) {
  std::string bytes;
  while (!token.empty()) {
    const auto [code, length] = first_character(token);
    if (length == 0 || code >= std::ssize(byte_of_character) || !byte_of_character[code]) return std::nullopt;
    bytes += *byte_of_character[code];
    token.remove_prefix(length);
  }
  return bytes;
}

}  // namespace pptrain
