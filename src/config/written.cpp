#include "written.hpp"

#include <toml++/toml.h>

#include <sstream>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

Value to_value(const toml::node& node, const std::string& key, const std::string& origin) {
  Value value;
  value.key = key;
  value.origin = origin;
  std::ostringstream spelling;
  spelling << toml::node_view(node);
  value.spelling = spelling.str();
  if (const auto* text = node.as_string()) {
    value.kind = Value::Kind::text;
    value.spelling = text->get();
  } else if (const auto* integer = node.as_integer()) {
    value.kind = Value::Kind::integer;
    value.whole = integer->get();
    value.number = static_cast<double>(value.whole);
  } else if (const auto* real = node.as_floating_point()) {
    value.kind = Value::Kind::real;
    value.number = real->get();
    value.spelling = fmt::format("{}", value.number);
  } else if (const auto* boolean = node.as_boolean()) {
    value.kind = Value::Kind::boolean;
    value.whole = boolean->get() ? 1 : 0;
  } else if (const auto* list = node.as_array()) {
    value.kind = Value::Kind::list;
    for (const toml::node& item : *list) value.items.push_back(to_value(item, key, origin));
  }
  return value;
}

template <class Origin>
void flatten(const toml::node& node, const std::string& name, const Origin& origin_of, WrittenValues& values) {
  const std::string prefix = name.empty() ? "" : name + ".";
  if (const auto* table = node.as_table()) {
    for (const auto& [key, child] : *table) flatten(child, prefix + std::string(key.str()), origin_of, values);
  } else if (node.is_array_of_tables()) {
    int index = 0;
    for (const toml::node& child : *node.as_array())
      flatten(child, prefix + std::to_string(index++), origin_of, values);
  } else {
    values[name] = to_value(node, name, origin_of(node));
  }
}

}  // namespace

WrittenValues read_toml_file(const fs::path& file) {
  const auto origin_of = [&](const auto& part) {
    return fmt::format("{}, line {}", file.string(), part.source().begin.line);
  };
  WrittenValues values;
  try {
    flatten(toml::parse(read_file(file)), "", origin_of, values);
  } catch (const toml::parse_error& error) {
    if (file.extension() == ".yml" || file.extension() == ".yaml") {
      refuse("{0} is YAML, and a config is TOML. `pptrain import {0}` converts one of Axolotl or LLaMA-Factory",
             file.string());
    }
    refuse("{}: {}. A config is TOML in UTF-8, with text in straight quotes", origin_of(error), error.description());
  }
  return values;
}

std::string toml_of(const Value& value) {
  std::ostringstream text;
  if (value.kind == Value::Kind::text) {
    text << toml::toml_formatter(toml::value(value.spelling), toml::format_flags::allow_unicode_strings);
  } else if (value.kind == Value::Kind::list) {
    text << '[';
    for (const Value& item : value.items) text << (&item == value.items.data() ? "" : ", ") << toml_of(item);
    text << ']';
  } else if (value.kind == Value::Kind::real) {
    const std::string digits = fmt::format("{}", value.number);
    text << digits << (digits.find_first_not_of("-0123456789") == std::string::npos ? ".0" : "");
  } else {
    text << value.spelling;
  }
  return text.str();
}

WrittenValues read_setting(const std::string& key, const std::string& text, const std::string& origin) {
  toml::table parsed;
  try {
    parsed = toml::parse("value = " + text);
  } catch (const toml::parse_error&) {
    parsed.insert("value", text);
  }
  WrittenValues values;
  flatten(
      *parsed.get("value"), key, [&](const toml::node&) { return origin; }, values);
  if (values.contains(key) && values[key].kind != Value::Kind::text) values[key].spelling = text;
  return values;
}

}  // namespace pptrain
