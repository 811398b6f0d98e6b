#include "fields.hpp"

#include <fmt/ranges.h>

#include <boost/algorithm/string/case_conv.hpp>
#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

// Finding a key takes time in proportion to their number.
constexpr int most_fields = 4096;
constexpr std::string_view spaces = " \t\r\n";

/// `name` may go into lists and objects, as in "answers.0.text". The columns of a CSV file come in lower case.
const Fields& users_field(const Fields& record, const std::string& name, std::string_view key,
                          std::vector<std::string>& origins) {
  for (const std::string& spelling : {name, boost::to_lower_copy(name)}) {
    if (record.contains(spelling)) return record.at(origins.emplace_back(spelling));
  }
  origins.push_back(name.substr(0, name.find('.')) + ".");
  std::string path = "/" + name;
  std::ranges::replace(path, '.', '/');
  try {
    return record.at(Fields::json_pointer(path));
  } catch (const Fields::exception&) {
    refuse(R"(data.{} names "{}", which is not in it. {})", key, name, describe_fields(record));
  }
}

std::string filled_format(std::string_view format, const Fields& record, const std::string& key,
                          std::vector<std::string>& origins) {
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
    const Fields& value = users_field(record, std::string(format.substr(1, end - 1)), key, origins);
    if (!value.is_null()) text += value.is_string() ? value.get<std::string>() : json_text(value);
    format.remove_prefix(end + 1);
  }
  return text.append(format);
}

bool has_huge_number(const Fields& value) {
  if (value.is_structured()) return std::ranges::any_of(value, has_huge_number);
  return value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63;
}

bool has_long_integer(const Fields& value) {
  return value.is_structured() ? std::ranges::any_of(value, has_long_integer) : value.is_binary();
}

void keep_digits(Fields& value, const Fields& quoted) {
  if (value.is_number_float() && quoted.is_string()) {
    const auto& digits = quoted.get_ref<const std::string&>();
    value = Fields::binary({digits.begin(), digits.end()});
  } else if (value.is_structured()) {
    auto other = quoted.begin();
    for (Fields& item : value) keep_digits(item, *other++);
  }
}

/// The parser would round an integer past 64 bits, but not one in quotes. `json` is valid.
std::string with_integers_quoted(std::string_view json) {
  std::string text;
  for (size_t at = 0, end = 0; at < json.size(); at = end) {
    end = at + 1;
    if (json[at] == '"') {
      while (json[end] != '"') end += json[end] == '\\' ? 2 : 1;
      ++end;
    } else if (json[at] == '-' || std::isdigit(static_cast<uint8_t>(json[at])) != 0) {
      end = std::min(json.find_first_not_of("0123456789.eE+-", at), json.size());
    }
    const std::string_view token = json.substr(at, end - at);
    const bool is_integer = token.find_first_not_of("-0123456789") == std::string_view::npos;
    text += is_integer ? fmt::format("\"{}\"", token) : token;
  }
  return text;
}

}  // namespace

Fields parse_fields(std::string_view json, std::string_view what) {
  check_json_limits(json, most_fields);
  try {
    // The parser takes a zero byte for the end, and would pass over the rest.
    if (json.find('\0') != std::string_view::npos) refuse("{} is not JSON (it has a zero byte). Repair it", what);
    Fields value = Fields::parse(json);
    if (has_huge_number(value)) keep_digits(value, Fields::parse(with_integers_quoted(json)));
    return value;
  } catch (const Fields::exception& error) {
    if (json.starts_with("{'") || json.starts_with("[{'")) {
      refuse("{} is not JSON, but as Python prints it. Write it with json.dumps or to_json", what);
    }
    std::string reason = reason_of(error);
    // The parser counts lines from the start of the record.
    const bool one_line = json.find('\n') == std::string_view::npos;
    if (const size_t place = reason.find(one_line ? "column" : "line"); place != std::string::npos) {
      reason.replace(0, place, one_line ? "" : "its ");
    }
    refuse("{} is not JSON in UTF-8 ({}). Repair it", what, reason);
  }
}

void round_long_integers(Fields& value) {
  if (value.is_binary()) value = Fields::parse(value.get_binary());
  if (value.is_structured()) std::ranges::for_each(value, round_long_integers);
}

std::string json_text(const Fields& value) {
  if (value.is_binary()) return {value.get_binary().begin(), value.get_binary().end()};
  if (!has_long_integer(value)) return value.dump();
  std::vector<std::string> items;
  for (const auto& [name, item] : value.items()) {
    items.push_back((value.is_object() ? Fields(name).dump() + ":" : "") + json_text(item));
  }
  return fmt::format("{}{}{}", value.is_object() ? '{' : '[', fmt::join(items, ","), value.is_object() ? '}' : ']');
}

std::vector<std::string> add_mapped_fields(const DataSource& source, Fields& record) {
  std::vector<std::string> origins;
  std::vector<std::pair<std::string, Fields>> made;  // first, since one may take the name of another's origin
  made.reserve(source.columns.size() + source.formats.size());
  for (const auto& [name, column] : source.columns) {
    made.emplace_back(name, users_field(record, column, "columns." + name, origins));
  }
  for (const auto& [name, format] : source.formats) {
    made.emplace_back(name, filled_format(format, record, name + "_format", origins));
  }
  for (auto& [name, value] : made) record[name] = std::move(value);
  return origins;
}

const Fields& value_of(const Fields& object, const char* name) {
  static const Fields null;
  if (!object.is_object()) return null;
  // Most names that are asked for are absent, and their length tells that sooner than `find` would.
  const std::string_view wanted = name;
  for (const auto& [key, value] : object.get_ref<const Fields::object_t&>()) {
    if (key == wanted) return value;
  }
  return null;
}

const char* first_present(const Fields& object, FieldNames names) {
  const auto* found = std::ranges::find_if(names, [&](const char* name) { return !value_of(object, name).is_null(); });
  return *(found == names.end() ? names.begin() : found);
}

bool has_any(const Fields& object, FieldNames names) {
  return !value_of(object, first_present(object, names)).is_null();
}

void require_fields(const Fields& record, FieldNames names) {
  for (const char* name : names) {
    if (has_any(record, {name})) continue;
    refuse(R"({0} is missing. {1}. Fill it in, or name the field that holds it with data.columns.{0} = "NAME")", name,
           describe_fields(record));
  }
}

const std::string& string_of(const Fields& object, const char* name, std::string_view prefix) {
  const Fields& value = value_of(object, name);
  if (!value.is_string()) {
    refuse("{}{} must be a string, but is {}", prefix, name, value.is_null() ? "missing" : value.type_name());
  }
  return value.get_ref<const std::string&>();
}

bool is_text(const Fields& value) { return value.is_string() || value.is_number() || value.is_binary(); }

std::string text_of(const Fields& object, const char* name, std::string_view prefix) {
  const Fields& value = value_of(object, name);
  return value.is_number() || value.is_binary() ? json_text(value) : string_of(object, name, prefix);
}

std::string optional_text_of(const Fields& object, const char* name) {
  return value_of(object, name).is_null() ? "" : text_of(object, name);
}

Fields unpacked(const Fields& object, const char* name, std::string_view prefix) {
  const Fields& value = value_of(object, name);
  if (!value.is_string()) return value;
  const auto& json = value.get_ref<const std::string&>();
  if (trimmed(json).empty()) return {};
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

std::string_view trimmed(std::string_view text) {
  return trimmed_end(text.substr(std::min(text.find_first_not_of(spaces), text.size())));
}

std::string_view trimmed_end(std::string_view text) { return text.substr(0, text.find_last_not_of(spaces) + 1); }

}  // namespace pptrain
