#pragma once

#include <charconv>
#include <map>

#include "pptrain/base/error.hpp"
#include "pptrain/config/adapter_choice.hpp"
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
  const std::string& required(const std::string& flag) const {
    if (!flags.contains(flag)) refuse("--{} is missing. See this command's --help", flag);
    return flags.at(flag);
  }
  template <class Number>
  Number number(const std::string& flag, Number fallback, Number least, Number most) const {
    if (!flags.contains(flag)) return fallback;
    const std::string& text = flags.at(flag);
    Number value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && *end == '\0' && value >= least && value <= most) return value;
    refuse("--{}: \"{}\" is no {}number from {} to {}", flag, text, std::is_integral_v<Number> ? "whole " : "", least,
           most);
  }
  AdapterChoice adapter(const Config& job) const {
    if (!job.sweep.empty() && !flags.contains("adapter") && !flags.contains("no-adapter")) {
      refuse("the config is a sweep, which has several adapters. Use one run's own config, such as {}",
             (job.sweep[0].output_dir / "resolved_config.toml").string());
    }
    return {value_of("adapter").value_or(job.output_dir / "adapter"), !flags.contains("no-adapter"),
            flags.contains("other-weights")};
  }
};

struct Flag {
  const char* name;
  const char* help;
  const char* value_name = nullptr;  ///< if it takes a value
};
inline constexpr Flag json_flag{"json", "print the result as JSON"};

inline constexpr Flag adapter_flag{"adapter", "another adapter than the run's last, such as its best_adapter", "DIR"};
inline constexpr Flag no_adapter_flag{"no-adapter", "use the model without the adapter"};
inline constexpr Flag other_weights_flag{"other-weights", "accept a model.path that the adapter was not trained on"};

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
Command eval_command();
Command sample_command();
Command merge_command();
Command export_command();
Command import_command();
Command keys_command();

}  // namespace pptrain
