// A config, written back as TOML.

#include <fmt/format.h>

#include <algorithm>

#include "keys.hpp"
#include "written.hpp"

namespace pptrain {
namespace {

/// Users name the fields of template_arguments, so a part may need quotes.
std::string dotted_key(const std::string& name) {
  const size_t dot = name.find('.');
  Value part;
  part.kind = Value::Kind::text;
  part.spelling = name.substr(0, dot);
  const bool is_bare = !part.spelling.empty() && std::ranges::all_of(part.spelling, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
  });
  return (is_bare ? part.spelling : toml_of(part)) +
         (dot == std::string::npos ? "" : "." + dotted_key(name.substr(dot + 1)));
}

/// Only what the user wrote, since an evaluation set inherits what it leaves out.
std::string source_tables_text(const Config& config, std::string_view table, size_t count) {
  std::string text;
  for (size_t index = 0; index < count; ++index) {
    text += fmt::format("\n[[{}]]\n", table);
    const std::string prefix = fmt::format("{}.{}.", table, index);
    for (const auto& [name, value] : config.in_toml) {
      if (name.starts_with(prefix)) text += fmt::format("{} = {}\n", dotted_key(name.substr(prefix.size())), value);
    }
  }
  return text;
}

}  // namespace

std::string config_text(const Config& config, const std::map<std::string, std::string>& remarks) {
  std::string text;
  std::string table;
  for (const Key<Config>& key : config_keys()) {
    const std::string name(key.name);
    if (!config.in_toml.contains(name)) continue;
    const size_t start = name.find('.') + 1;  // 0 outside the tables
    if (start > 0 && std::exchange(table, name.substr(0, start - 1)) != name.substr(0, start - 1))
      text += fmt::format("\n[{}]\n", table);
    if (name.ends_with("_command")) {
      text += fmt::format("# {} is left out, since it may hold a secret\n", name.substr(start));
      continue;
    }
    const bool has_remark = remarks.contains(name) && !remarks.at(name).empty();
    text += fmt::format("{} = {}{}\n", name.substr(start), config.in_toml.at(name),
                        has_remark ? "  # " + remarks.at(name) : "");
  }
  return text + source_tables_text(config, "data", config.data.size()) +
         source_tables_text(config, "eval_data", config.eval_data.size());
}

}  // namespace pptrain
