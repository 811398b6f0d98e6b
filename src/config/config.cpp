#include "pptrain/config/config.hpp"

#include <algorithm>
#include <numeric>

#include "foreign_keys.hpp"
#include "keys.hpp"
#include "pptrain/base/error.hpp"
#include "sweep_tables.hpp"

namespace pptrain {
namespace {

constexpr std::array<std::string_view, 2> source_tables{"data", "eval_data"};

/// Keys that say the same thing in two ways.
constexpr std::array<std::pair<const char*, const char*>, 3> exclusive_keys{
    {{"train.epochs", "train.steps"},
     {"train.tokens_per_step", "train.examples_per_step"},
     {"optimizer.warmup_steps", "optimizer.warmup_ratio"}}};

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> costs(to.size() + 1);
  std::iota(costs.begin(), costs.end(), 0);
  for (const char letter : from) {
    size_t diagonal = costs[0]++;
    for (size_t i = 1; i < costs.size(); ++i) {
      const size_t cost = std::min({costs[i] + 1, costs[i - 1] + 1, diagonal + (letter == to[i - 1] ? 0 : 1)});
      diagonal = std::exchange(costs[i], cost);
    }
  }
  return costs.back();
}

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

[[noreturn]] void refuse_unknown(const Value& value) {
  if (const auto ours = our_way_for(value.key)) refuse("{}: unknown key {}. {}", value.origin, value.key, *ours);
  std::vector<std::string> known;
  for (const auto& key : config_keys()) known.emplace_back(key.name);
  for (const std::string_view table : source_tables) {
    for (const auto& key : source_keys()) known.push_back(fmt::format("{}.{}", table, key.name));
  }
  // The last part counts double, so that a key in the wrong table is found too.
  const auto nearest = std::ranges::min_element(known, {}, [&](const std::string& name) {
    return edit_distance(value.key, name) + 2 * edit_distance(last_part(value.key), last_part(name));
  });
  refuse("{}: unknown key {}. Did you mean {}?", value.origin, value.key, *nearest);
}

bool has_entry(const WrittenValues& values, std::string_view table, size_t index) {
  const std::string prefix = fmt::format("{}.{}.", table, index);
  const auto next = values.lower_bound(prefix);
  return next != values.end() && next->first.starts_with(prefix);
}

/// "data.path" means the only [[data]] table.
std::string indexed_name(const Value& value, const WrittenValues& earlier) {
  for (const std::string_view table : source_tables) {
    if (!value.key.starts_with(fmt::format("{}.", table))) continue;
    const std::string rest = value.key.substr(table.size() + 1);
    if (rest.find_first_of("0123456789") == 0) continue;
    std::string name = fmt::format("{}.0.{}", table, rest);
    if (has_entry(earlier, table, 1)) {
      refuse("{}: there are several [[{}]] tables. Say which, as in {}", value.origin, table, name);
    }
    return name;
  }
  return value.key;
}

void merge(const WrittenValues& changes, WrittenValues& values) {
  for (const auto& [name, value] : changes) values[indexed_name(value, values)] = value;
}

void erase_alternative_to(const std::string& key, WrittenValues& values) {
  for (const auto& [one, other] : exclusive_keys) {
    if (key == one || key == other) values.erase(key == one ? other : one);
  }
}

void apply_override(const std::string& setting, WrittenValues& values) {
  const size_t equals = setting.find('=');
  if (equals == std::string::npos)
    refuse("--set {}: write it as table.key=value", setting.substr(0, setting.find(' ')));
  const std::string key = setting.substr(0, equals);
  erase_alternative_to(key, values);
  std::erase_if(values, [&](const auto& entry) { return entry.first.starts_with(key + "."); });
  if ((key == "sweep" || std::ranges::count(source_tables, key) > 0) && setting.ends_with("=[]")) return;
  merge(read_setting(key, setting.substr(equals + 1), "--set"), values);
}

Value default_of(const std::string& name, std::string_view fallback) {
  return read_setting(name, std::string(fallback), "default").at(name);
}

/// Takes the values of `keys` out of `values`, with defaults for the others.
template <class Target>
Target take(std::span<const Key<Target>> keys, const std::string& prefix, WrittenValues& values) {
  Target target;
  for (const Key<Target>& key : keys) {
    const std::string name = prefix + std::string(key.name);
    if (name.ends_with(".FIELD")) {  // stands for every key of a table
      const std::string table = name.substr(0, name.rfind('.') + 1);
      for (auto at = values.lower_bound(table); at != values.end() && at->first.starts_with(table);) {
        key.read(target, values.extract(at++).mapped());
      }
    } else if (const auto written = values.extract(name)) {
      key.read(target, written.mapped());
    } else if (!key.fallback.empty()) {
      key.read(target, default_of(name, key.fallback));
    }
  }
  return target;
}

std::vector<DataSource> take_sources(std::string_view table, WrittenValues& values) {
  std::vector<DataSource> sources;
  while (has_entry(values, table, sources.size())) {
    sources.push_back(take(source_keys(), fmt::format("{}.{}.", table, sources.size()), values));
  }
  return sources;
}

void check_complete(const Config& config, const std::string& file) {
  const auto lacks_path = [](const DataSource& source) { return source.path.empty(); };
  if (config.output_dir.empty()) refuse("{}: output_dir is missing. Put output_dir = \"runs/NAME\" at the top", file);
  if (config.model.path.empty()) refuse("{}: model.path is missing. Give a folder or a Hub id under [model]", file);
  if (config.data.empty() || std::ranges::any_of(config.data, lacks_path)) {
    refuse("{}: data.path is missing. Name a file under [[data]]", file);
  }
  if (std::ranges::any_of(config.eval_data, lacks_path)) {
    refuse("{}: eval_data.path is missing. Name a file under [[eval_data]]", file);
  }
  if (std::ranges::any_of(config.eval_data, [](const DataSource& source) { return source.eval_fraction > 0; })) {
    refuse("{}: all of an [[eval_data]] file is evaluated. Remove eval_data.eval_fraction", file);
  }
  if (std::ranges::any_of(config.eval_data, [](const DataSource& source) { return source.weight != 1; })) {
    refuse("{}: each [[eval_data]] set is evaluated once, and apart. Remove eval_data.weight", file);
  }
  for (const auto& [one, other] : exclusive_keys) {
    if (config.given.contains(one) && config.given.contains(other)) {
      refuse("{}: {} and {} are both set. Keep one", file, one, other);
    }
  }
}

std::string canonical_spelling(const Value& value) {
  if (value.kind == Value::Kind::integer && std::abs(value.number) >= 0x1p53) return std::to_string(value.whole);
  if (value.kind == Value::Kind::integer || value.kind == Value::Kind::real) return fmt::format("{}", value.number);
  if (value.kind != Value::Kind::list) return value.spelling;
  std::string items;
  for (const Value& item : value.items) items += (items.empty() ? "" : ", ") + canonical_spelling(item);
  return "[" + items + "]";
}

void remember(const std::string& name, const Value& value, Config& config) {
  config.settled[name] = canonical_spelling(value);
  config.in_toml[name] = toml_of(value);
  for (const auto& [one, other] : exclusive_keys) {
    if (name == other) config.in_toml.erase(one);
  }
}

Config config_of(WrittenValues values) {
  const WrittenValues all = values;
  Config config = take(config_keys(), "", values);
  for (const auto& [name, value] : all) {
    config.given[name] = value.spelling;
    config.in_toml[name] = toml_of(value);
  }
  for (const Key<Config>& key : config_keys()) {
    const std::string name(key.name);
    if (all.contains(name) || !key.fallback.empty())
      remember(name, all.contains(name) ? all.at(name) : default_of(name, key.fallback), config);
  }
  config.data = take_sources("data", values);
  config.eval_data = take_sources("eval_data", values);
  if (!values.empty()) refuse_unknown(values.begin()->second);
  return config;
}

Config build(const WrittenValues& from_file, const std::vector<std::string>& overrides) {
  WrittenValues values;
  merge(from_file, values);
  for (const std::string& setting : overrides) apply_override(setting, values);

  std::vector<SweepTable> tables = take_sweep_tables(values);
  Config config = config_of(values);
  if (!tables.empty()) check_shared_settings(config);
  for (SweepTable& table : tables) {
    Value& folder = table.changes["output_dir"];
    folder.key = "output_dir";
    folder.kind = Value::Kind::text;
    folder.spelling = config.output_dir / table.name;
    WrittenValues own = values;
    for (const auto& [key, value] : table.changes) erase_alternative_to(key, own);
    merge(table.changes, own);
    config.sweep.push_back(config_of(std::move(own)));
    config.sweep.back().name = table.name;
  }
  return config;
}

}  // namespace

void Config::set(const std::string& key, const std::string& text) {
  const Value value = default_of(key, text);
  std::ranges::find(config_keys(), key, &Key<Config>::name)->read(*this, value);
  remember(key, value, *this);
}

Config config_from_overrides(const std::vector<std::string>& overrides) { return build({}, overrides); }

Config load_config(const fs::path& file, const std::vector<std::string>& overrides) {
  Config config = build(read_toml_file(file), overrides);
  check_complete(config, file.string());
  for (const Config& run : config.sweep) check_complete(run, file.string());
  return config;
}

}  // namespace pptrain
