#pragma once

#include <nlohmann/json.hpp>

#include "pptrain/base/error.hpp"
#include "pptrain/base/files.hpp"

namespace pptrain {

using Json = nlohmann::json;

/// Refuses nesting past 64 levels, which would overflow the stack of whoever copies or prints the value.
Json parse_json(std::string_view text);
/// The same limit, and one on an object's fields, for whoever parses the text in another way.
void check_json_limits(std::string_view text, int most_fields);
/// The library's message without its code.
std::string reason_of(const Json::exception& error);

/// Null if the field is missing: files write an absent value either way.
inline const Json& field(const Json& object, const char* name) {
  static const Json null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

template <class T>
T field_or(const Json& object, const char* name, T fallback) {
  const Json& value = field(object, name);
  return value.is_null() ? fallback : value.get<T>();
}

/// Calls `read` with the file's content, and puts the file's name before whatever it finds wrong.
template <class Read>
auto read_json_file(const fs::path& path, const Read& read) {
  const std::string text = read_file(path);
  try {
    return read(parse_json(text));
  } catch (const Json::exception& error) {
    refuse("{}: {}. Repair the file, or download it again", path.string(), reason_of(error));
  } catch (const Refusal& error) {
    refuse("{}: {}", path.string(), error.what());
  }
}

}  // namespace pptrain
