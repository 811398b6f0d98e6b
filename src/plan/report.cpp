#include <fmt/ranges.h>

#include <algorithm>

#include "pptrain/base/json.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {
namespace {

constexpr std::array recompute_names{"kept", "recomputed", "recomputed from the host"};
constexpr std::array recompute_keys{"kept", "recomputed", "offloaded"};
constexpr std::array purpose_names{"weights", "adapter", "activations", "scratch"};

int64_t layers_with(const Layout& layout, int stage, size_t recompute) {
  int64_t count = 0;
  for (int layer = 0; layer < std::ssize(layout.recompute); ++layer)
    count += layout.stage_of_layer(layer) == stage && layout.recompute[layer] == static_cast<RecomputePolicy>(recompute)
                 ? 1
                 : 0;
  return count;
}

int64_t streamed_count(const Layout& layout, int stage) {
  return std::ranges::count(layout.streamed_layers, stage, [&](int layer) { return layout.stage_of_layer(layer); });
}

std::string strategy_of(const Layout& layout, int stage) {
  std::vector<std::string> parts;
  for (size_t kind = 0; kind < recompute_names.size(); ++kind) {
    if (const int64_t count = layers_with(layout, stage, kind))
      parts.push_back(fmt::format("{} {}", count, recompute_names[kind]));
  }
  if (const int64_t count = streamed_count(layout, stage))
    parts.push_back(fmt::format("{} with streamed weights", count));
  const MemoryOptions& options = layout.memory_options[stage];
  if (options.optimizer_on_host) parts.emplace_back("optimizer on the host");
  if (options.dequantized_bytes < traits_of(layout.device).dequantized_bytes) {
    parts.push_back("weights dequantized in slices of " + format_bytes(options.dequantized_bytes));
  }
  if (options.mlp_tokens < layout.token_capacity)
    parts.push_back(fmt::format("MLP in slices of {} tokens", options.mlp_tokens));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string heading_of(const Layout& layout) {
  return fmt::format("{} stage(s) x {} replica(s), micro-batches of about {} tokens{}, {}{}", layout.stages,
                     layout.replicas, layout.micro_batch_tokens,
                     layout.chunks > 1 ? fmt::format(", {} interleaved chunks", layout.chunks) : "",
                     name_of(layout.precision), layout.int8_matmul ? " with int8 matmuls" : "");
}

std::string layers_text(const Layout& layout, int stage) {
  std::vector<std::string> parts;
  for (const LayerRange& range : layout.ranges) {
    if (range.stage == stage) parts.push_back(fmt::format("{}-{}", range.first, range.first + range.count - 1));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string bar_of(const StagePlan& stage) {
  constexpr int64_t cells = 24;
  const int64_t full = std::max(stage.capacity_bytes, stage.peak_bytes);
  std::string bar;
  int64_t sum = 0;
  const auto extend = [&](int64_t bytes, char mark) {
    sum += bytes;
    bar.resize(std::lround(cells * static_cast<double>(sum) / static_cast<double>(full)), mark);
  };
  for (size_t purpose = 0; purpose < stage.by_purpose.size(); ++purpose)
    extend(stage.by_purpose[purpose], "#+=:"[purpose]);
  extend(stage.peak_bytes - stage.arena_bytes, '.');
  return fmt::format("[{:<{}}]{}", bar, cells, stage.peak_bytes > stage.capacity_bytes ? " too much" : "");
}

/// With a leading newline, unless it is empty.
std::string streaming_note(const Plan& plan) {
  if (plan.layout.streamed_layers.empty() || plan.layout.device == DeviceKind::cpu) return "";
  int64_t bytes = 0;
  for (const StagePlan& stage : plan.stages) bytes += stage.streamed_bytes;
  return fmt::format(
      "\n{} of weights wait in host memory. If each card's link carries {:.3g} GB/s, that costs an estimated {:.0f}% "
      "of "
      "the speed.\nA riser may carry a quarter of that: `pptrain doctor` measures the link, and "
      "hardware.host_link_rate "
      "tells the planner.",
      format_bytes(bytes), static_cast<double>(plan.streaming.link_rate) / 1e9, 100 * (1 - plan.streaming.speed_share));
}

}  // namespace

std::string Plan::summary() const {
  std::string text = "Split: " + heading_of(layout);
  for (int stage = 0; stage < layout.stages; ++stage) {
    text += fmt::format("\n  stage {}: layers {}{} ({}), {} of {}", stage, layers_text(layout, stage),
                        stage + 1 == layout.stages ? " and the head" : "", strategy_of(layout, stage),
                        format_bytes(stages[stage].peak_bytes), format_bytes(stages[stage].capacity_bytes));
  }
  return text + streaming_note(*this);
}

std::string Plan::table(const std::optional<Estimate>& estimate) const {
  std::string text =
      heading_of(layout) +
      "\n\nGiB   layers  weights #  adapter +  activations =  scratch :  reserve .   peak     of   host\n";
  const auto gib = [](int64_t bytes) { return static_cast<double>(bytes) / gibibyte; };
  for (int index = 0; index < layout.stages; ++index) {
    const StagePlan& stage = stages[index];
    const auto [weights, adapter, activations, scratch] = stage.by_purpose;
    text += fmt::format("{:<4}{:>8}{:>11.2f}{:>11.2f}{:>15.2f}{:>11.2f}{:>11.2f}{:>7.2f}{:>7.2f}{:>7.2f}  {}\n", index,
                        layout.chunks > 1 ? std::to_string(layout.layers_of(index).size()) : layers_text(layout, index),
                        gib(weights), gib(adapter), gib(activations), gib(scratch),
                        gib(stage.peak_bytes - stage.arena_bytes), gib(stage.peak_bytes), gib(stage.capacity_bytes),
                        gib(stage.host_bytes), bar_of(stage));
  }
  text += '\n';
  for (int stage = 0; stage < layout.stages; ++stage)
    text += fmt::format("Stage {}: {}\n", stage, strategy_of(layout, stage));
  if (const std::string note = streaming_note(*this); !note.empty()) text += note + '\n';
  if (estimate) {
    text += fmt::format("\nEstimated for these cards, not measured: {:.0f} tokens/s, idle {:.0f}%\n",
                        estimate->tokens_per_second, 100 * idle_share);
  }
  if (estimate && estimate->steps > 0) {
    text += fmt::format("With this data: {} steps in about {}, without evaluation\n", estimate->steps,
                        format_duration(estimate->seconds));
  }
  return text;
}

std::string Plan::json(const std::optional<Estimate>& estimate, const std::vector<std::string>& remedies) const {
  Json report{{"fits", fits},
              {"replicas", layout.replicas},
              {"chunks", layout.chunks},
              {"micro_batch_tokens", layout.micro_batch_tokens},
              {"precision", name_of(layout.precision)},
              {"matmul", layout.int8_matmul ? "int8" : "exact"},
              {"head_matmul", layout.int8_head ? "int8" : "exact"}};
  for (int index = 0; index < layout.stages; ++index) {
    const StagePlan& stage = stages[index];
    const MemoryOptions& options = layout.memory_options[index];
    Json entry{{"first_layer", layout.ranges[index].first},
               {"layer_count", layout.layers_of(index).size()},
               {"arena_bytes", stage.arena_bytes},
               {"peak_bytes", stage.peak_bytes},
               {"capacity_bytes", stage.capacity_bytes},
               {"host_bytes", stage.host_bytes},
               {"streamed_layers", streamed_count(layout, index)},
               {"streamed_bytes", stage.streamed_bytes},
               {"optimizer_on_host", options.optimizer_on_host},
               {"expansion_bytes", options.dequantized_bytes},
               {"mlp_tokens", options.mlp_tokens}};
    for (size_t i = 0; i < purpose_names.size(); ++i) entry["bytes"][purpose_names[i]] = stage.by_purpose[i];
    for (size_t i = 0; i < recompute_keys.size(); ++i)
      entry["layers"][recompute_keys[i]] = layers_with(layout, index, i);
    report["stages"].push_back(entry);
  }
  if (!layout.streamed_layers.empty())
    report["streaming"] = {{"host_link_rate", streaming.link_rate}, {"speed_share", streaming.speed_share}};
  if (estimate) report["estimate"] = {{"tokens_per_second", estimate->tokens_per_second}, {"idle_share", idle_share}};
  if (estimate && estimate->steps > 0)
    report["estimate"].update({{"steps", estimate->steps}, {"seconds", estimate->seconds}});
  if (!fits) report["remedies"] = remedies;
  return report.dump(2) + "\n";
}

}  // namespace pptrain
