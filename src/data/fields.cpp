#include "fields.hpp"

#include <fmt/ranges.h>

#include <boost/algorithm/string/case_conv.hpp>
#include "pptrain/formats/json.hpp"

namespace pptrain {
namespace {

// Finding a key takes time in proportion to their number.
constexpr int most_fields = 4096;

/// `name` may go into lists and objects, as in "answers.0.text". The columns of a CSV file come in lower case.
const Fields& users_field(const Fields& record, const std::string& name, std::string_view key) {
  for (const std::string& spelling : {name, boost::to_lower_copy(name)}) {
    if (record.contains(spelling)) return record.at(spelling);
  }
  std::string path = "/" + name;
  std::ranges::replace(path, '.', '/');
  try {
    return record.at(Fields::json_pointer(path));
  } catch (const Fields::exception&) {
    refuse(R"(data.{} names "{}", which is not in it. {})", key, name, describe_fields(record));
  }
}

std::string filled_format(std::string_view format, const Fields& record, const std::string& key) {
  std::string text;
  for (size_t brace = 0; (brace = format.find_first_of("{}")) != std::string_view::npos;) {
    text += format.substr(0, brace);
    format.remove_prefix(brace);
    if (format.starts_with("{{") || format.starts_with("}}")) {
      text += format.front();
      format.remove_prefix(2);
      continue;
    }
    const size_t end = format.find('}');
    if (end == 0 || end == std::string_view::npos) {
      refuse("data.{} has a single brace. Write {{name}} for a field, and {{{{ or }}}} for a brace", key);
    }
    const Fields& value = users_field(record, std::string(format.substr(1, end - 1)), key);
    if (!value.is_null()) text += value.is_string() ? value.get<std::string>() : value.dump();
    format.remove_prefix(end + 1);
  }
  return text.append(format);
}

}  // namespace

Fields parse_fields(std::string_view json, std::string_view what) {
  check_json_limits(json, most_fields);
  try {
    // The parser takes a zero byte for the end, and would pass over the rest.
    if (json.find('\0') != std::string_view::npos) refuse("{} is not JSON (it has a zero byte). Repair it", what);
    return Fields::parse(json);
  } catch (const Fields::exception& error) {
    std::string reason = reason_of(error);
    // The parser counts lines from the start of the record.
    const bool one_line = json.find('\n') == std::string_view::npos;
    if (const size_t place = reason.find(one_line ? "column" : "line"); place != std::string::npos) {
      reason.replace(0, place, one_line ? "" : "its ");
    }
    refuse("{} is not JSON in UTF-8 ({}). Repair it", what, reason);
  }
}

void add_mapped_fields(const DataSource& source, Fields& record) {
  std::vector<std::pair<std::string, Fields>> made;  // first, since one may take the name of another's origin
  made.reserve(source.columns.size() + source.formats.size());
  for (const auto& [name, column] : source.columns) {
    made.emplace_back(name, users_field(record, column, "columns." + name));
  }
  for (const auto& [name, format] : source.formats) {
    made.emplace_back(name, filled_format(format, record, name + "_format"));
  }
  for (auto& [name, value] : made) record[name] = std::move(value);
}

const Fields& value_of(const Fields& object, const char* name) {
  static const Fields null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

const char* first_present(const Fields& object, FieldNames names) {
  const auto* found = std::ranges::find_if(names, [&](const char* name) { return !value_of(object, name).is_null(); });
  return *(found == names.end() ? names.begin() : found);
}

bool has_any(const Fields& object, FieldNames names) {
  return !value_of(object, first_present(object, names)).is_null();
}

const std::string& string_of(const Fields& object, const char* name, std::string_view prefix) {
  const Fields& value = value_of(object, name);
  if (!value.is_string()) {
    refuse("{}{} must be a string, but is {}", prefix, name, value.is_null() ? "missing" : value.type_name());
  }
  return value.get_ref<const std::string&>();
}

std::string text_of(const Fields& object, const char* name, std::string_view prefix) {
  const Fields& value = value_of(object, name);
  return value.is_number() ? value.dump() : string_of(object, name, prefix);
}

std::string optional_text_of(const Fields& object, const char* name) {
  return value_of(object, name).is_null() ? "" : text_of(object, name);
}

Fields unpacked(const Fields& object, const char* name, std::string_view prefix) {
  const Fields& value = value_of(object, name);
  if (!value.is_string()) return value;
  const auto& json = value.get_ref<const std::string&>();
  if (json.find_first_not_of(" \t\r\n") == std::string::npos) return {};
  return parse_fields(json, fmt::format("{}{}", prefix, name));
}

std::string describe_fields(const Fields& record) {
  std::vector<std::string> names;
  for (const auto& [name, value] : record.items()) {
    if (names.size() < 12) names.push_back(fmt::format("\"{:.40}\"{}", name, value.is_null() ? " (empty)" : ""));
  }
  if (names.empty()) return "It is empty";
  return fmt::format("It has {}{}", fmt::join(names, ", "), names.size() < record.size() ? " and more" : "");
}

}  // namespace pptrain
