#pragma once

#include <map>

#include "pptrain/config/config.hpp"

namespace pptrain {

/// What the user typed after the command's name.
struct Arguments {
  std::optional<fs::path> config_file;
  std::vector<std::string> overrides;
  std::map<std::string, std::string> flags;

  /// Refuses a missing CONFIG.
  Config config() const;
  Config config_or_defaults() const { return config_file ? config() : config_from_overrides(overrides); }
  std::optional<std::string> value_of(const std::string& flag) const {
    return flags.contains(flag) ? std::optional(flags.at(flag)) : std::nullopt;
  }
};

struct Flag {
  const char* name;
  const char* help;
  const char* value_name = nullptr;  ///< if it takes a value
};
inline constexpr Flag json_flag{"json", "print the result as JSON"};

struct Command {
  std::string_view name;  ///< empty for training
  std::string_view usage;
  std::string_view summary;
  std::vector<Flag> flags;
  void (*run)(const Arguments&);
};

Command train_command();
Command plan_command();
Command data_command();
Command fetch_command();
Command doctor_command();
Command bench_command();
Command keys_command();

}  // namespace pptrain
