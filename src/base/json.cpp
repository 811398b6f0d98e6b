#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

constexpr int deepest_nesting = 64;

}  // namespace

// A pass of its own, since the parser's callback makes it quadratic in the length of a list.
void check_json_limits(std::string_view text, int most_fields) {
  std::array<int, deepest_nesting + 1> fields{};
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
      fields[depth] = 0;
    } else if (letter == ']' || letter == '}') {
      depth = std::max(0, depth - 1);
    } else if (letter == ':' && fields[depth]++ == most_fields) {
      refuse("a JSON object has more than {} fields. Make it a list", most_fields);
    }
  }
}

Json parse_json(std::string_view text) {
  check_json_limits(text, INT32_MAX - 1);
  return Json::parse(text);
}

std::string reason_of(const Json::exception& error) {
  const std::string message = error.what();
  const size_t start = message.find("] ") + 2;
  // What the parser read last can be huge, or not text at all.
  return message.substr(start, message.find("; last read") - start);
}

}  // namespace pptrain
