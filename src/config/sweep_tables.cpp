#include "sweep_tables.hpp"

#include <strings.h>

#include <algorithm>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

constexpr size_t most_runs = 64;
constexpr size_t longest_name = 64;

/// It names a folder beside report.html, also on a file system that ignores case.
std::string checked_name(const Value& value, const std::vector<SweepTable>& earlier) {
  std::string name = value.text();
  const bool is_plain = std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("._-+=").find(static_cast<char>(letter)) != std::string::npos;
  });
  if (!is_plain || name.size() > longest_name || name[0] == '.' || strncasecmp(name.c_str(), "report.html", 11) == 0)
    value.reject(
        "a folder's name of up to 64 letters, digits and . _ - + =, other than report.html or one that starts with a "
        "dot");
  for (const SweepTable& other : earlier) {
    if (strcasecmp(other.name.c_str(), name.c_str()) == 0)
      refuse("{}: two [[sweep]] tables are called {}. Give each a name of its own", value.origin, name);
  }
  return name;
}

}  // namespace

std::vector<SweepTable> take_sweep_tables(WrittenValues& values) {
  std::vector<SweepTable> tables;
  for (std::string prefix = "sweep.0."; values.contains(prefix + "name");
       prefix = fmt::format("sweep.{}.", tables.size())) {
    const Value name = values.extract(prefix + "name").mapped();
    if (tables.size() == most_runs)
      refuse("{}: a sweep has at most {} runs. Split it into several jobs", name.origin, most_runs);
    SweepTable table;
    table.name = checked_name(name, tables);
    for (auto at = values.lower_bound(prefix); at != values.end() && at->first.starts_with(prefix);) {
      Value value = values.extract(at++).mapped();
      const std::string key = value.key.erase(0, prefix.size());
      if (!key.starts_with("lora.") && !key.starts_with("optimizer.") && key != "train.seed") {
        refuse(
            "{}: a [[sweep]] table cannot set {}. It takes name, train.seed and the keys of [lora] and [optimizer], "
            "written as in optimizer.learning_rate = 5e-4",
            value.origin, key);
      }
      table.changes[key] = std::move(value);
    }
    tables.push_back(std::move(table));
  }
  for (const auto& [key, value] : values) {
    if (key.starts_with("sweep.")) {
      refuse(
          R"({}: {} belongs to no named run. Start each run with [[sweep]] and name = "NAME"; --set counts them from sweep.0)",
          value.origin, key);
    }
  }
  return tables;
}

void check_shared_settings(const Config& config) {
  if (config.hardware.chunks > 1)
    refuse("hardware.chunks is {}, but a sweep fills the pipeline without interleaving. Remove the key",
           *config.hardware.chunks);
  for (const std::string* command : {&config.checkpoint.copy_command, &config.checkpoint.fetch_command}) {
    if (command->empty() || command->find("PPTRAIN_RUN") != std::string::npos) continue;
    refuse(
        "the runs of a sweep would overwrite each other's backups. Put \"$PPTRAIN_RUN\", which is each run's name, "
        "into the "
        "remote folder of both checkpoint.copy_command and checkpoint.fetch_command");
  }
}

}  // namespace pptrain
