#pragma once

#include <set>

#include "pptrain/config/config.hpp"

namespace pptrain {

/// What the user typed after the command's name.
struct Arguments {
  std::optional<fs::path> config_file;
  std::vector<std::string> overrides;
  std::set<std::string> flags;

  /// Refuses a missing CONFIG.
  Config config() const;
};

struct Flag {
  const char* name;
  const char* help;
};

struct Command {
  std::string_view name;  ///< empty for training
  std::string_view usage;
  std::string_view summary;
  std::vector<Flag> flags;
  void (*run)(const Arguments&);
};

Command train_command();
Command data_command();
Command fetch_command();
Command keys_command();

}  // namespace pptrain
