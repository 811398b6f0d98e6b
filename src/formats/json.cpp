#include "pptrain/formats/json.hpp"

namespace pptrain {
namespace {

constexpr int deepest_nesting = 64;

// A pass of its own, since the parser's callback makes it quadratic in the length of a list.
void check_nesting(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (letter == '\\') ++i;
    } else if (letter == '[' || letter == '{') {
      if (++depth > deepest_nesting) refuse("the JSON nests more than {} levels deep. Flatten it", deepest_nesting);
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  check_nesting(text);
  return Json::parse(text);
}

std::string reason_of(const Json::exception& error) {
  const std::string message = error.what();
  const size_t start = message.find("] ") + 2;
  // What the parser read last can be huge, or not text at all.
  return message.substr(start, message.find("; last read") - start);
}

}  // namespace pptrain
