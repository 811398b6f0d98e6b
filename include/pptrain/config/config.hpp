#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pptrain/backend/layout.hpp"
#include "pptrain/config/data_source.hpp"

namespace pptrain {

// An empty optional stands for "auto". The defaults are in the table of keys, src/config/keys.cpp.

struct ModelSettings {
  std::string path;
  Quantization quantization{};
  std::optional<DType> precision;
  std::optional<bool> int8_matmul;
  std::vector<std::string> add_tokens;
};

/// By its id, or else by its text.
struct TokenName {
  std::optional<int32_t> id;
  std::string text;
};

struct LoraSettings {
  int rank{};
  double alpha{};
  double dropout{};
  std::optional<std::vector<std::string>> targets;  ///< empty for "all"
  std::optional<fs::path> init_from;
  bool rslora{};
  bool dora{};
  int first_layer{};
  int last_layer{};                                    ///< -1 for the model's last
  std::optional<std::vector<TokenName>> train_tokens;  ///< an empty list for "none"
};

struct TrainSettings {
  std::optional<double> epochs;
  std::optional<int64_t> steps;  ///< replaces epochs
  int64_t max_length{};
  bool cut_freely{};
  std::optional<int64_t> tokens_per_step;
  std::optional<int64_t> examples_per_step;  ///< replaces tokens_per_step
  bool shuffle{};
  uint64_t seed{};
  std::optional<int64_t> eval_every;
  double dpo_beta{};
  bool dpo_against_base{};
};

enum class RateSchedule : uint8_t { cosine, linear, constant };

struct OptimizerSettings {
  std::optional<double> learning_rate;
  RateSchedule schedule{};
  std::optional<int64_t> warmup_steps;
  std::optional<double> warmup_ratio;  ///< replaces warmup_steps
  std::array<double, 2> betas{};
  double epsilon{};
  double weight_decay{};
  double clip_norm{};
  double loraplus_ratio{};
};

struct CheckpointSettings {
  double every_minutes{};
  std::optional<int64_t> every_steps;
  int64_t keep{};
  std::string copy_command;
  std::string fetch_command;
  double command_minutes{};
};

struct HardwareSettings {
  std::optional<DeviceKind> device;
  std::optional<int64_t> stages;
  std::optional<int64_t> chunks;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<RecomputePolicy> recompute;
  std::optional<bool> offload_inputs;
  std::optional<bool> offload_optimizer;
  std::optional<bool> offload_weights;
  int64_t host_link_rate{};  ///< bytes a second
  std::optional<int64_t> dequantized_bytes;
  std::optional<int64_t> mlp_tokens;
  std::vector<int64_t> memory_limits;  ///< none, one for all ranks, or one for each
  double timeout_seconds{};
  bool use_nccl{};
  bool pcie_peer_to_peer{};
  bool share_gpu{};
};

struct Config {
  fs::path output_dir;
  ModelSettings model;
  LoraSettings lora;
  std::vector<DataSource> data;
  std::vector<DataSource> eval_data;
  TrainSettings train;
  OptimizerSettings optimizer;
  CheckpointSettings checkpoint;
  HardwareSettings hardware;
  std::vector<Config> sweep;  ///< for each [[sweep]] table, the config of its run
  std::string name;           ///< of such a run

  std::map<std::string, std::string, std::less<>> given;  ///< the keys that the user set, as written
  std::map<std::string, std::string> settled;  ///< every key outside [[data]] and [[eval_data]], in canonical form
  std::map<std::string, std::string> in_toml;  ///< the same keys, and those given in these two, as TOML

  /// Settles a key outside [[data]] and [[eval_data]]. It does not count as given.
  void set(const std::string& key, const std::string& text);
};

/// Reads a TOML file, then applies `--set` arguments of the form table.key=value.
Config load_config(const fs::path& file, const std::vector<std::string>& overrides);
/// For commands that can do without a file, and so without the required keys.
Config config_from_overrides(const std::vector<std::string>& overrides);
/// TOML that gives the same config, but for the commands, which may hold secrets. `remarks` are comments, by key.
std::string config_text(const Config& config, const std::map<std::string, std::string>& remarks);
/// From "12GiB" and the like.
std::optional<int64_t> parse_bytes(const std::string& text);
/// A Markdown table of every key.
std::string config_reference();

}  // namespace pptrain
