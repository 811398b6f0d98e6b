#include "pptrain/plan/plan.hpp"

#include <algorithm>

#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/nf4.hpp"
#include "pptrain/pipeline/stage_memory.hpp"

namespace pptrain {
namespace {

constexpr int64_t most_token_counts = 16;
constexpr int64_t loss_chunk_tokens = 512;

void check_shapes(const ModelSetup& model, DeviceKind device) {
  const bool blocks = model.quantization == Quantization::nf4;
  for (const Product product : all_products) {
    const int64_t width = model.inputs(product);
    if (width % 8 != 0) refuse("the model has a layer {} wide. Choose one whose widths are multiples of 8", width);
    if (blocks && width % nf4::block_size != 0) {
      refuse("the model has a layer {} wide, and nf4 needs multiples of 64. Set model.quantization = \"none\"", width);
    }
  }
  const int size = model.spec.heads.size;
  if (device == DeviceKind::cuda && size != 64 && size != 128) {
    refuse(
        "the model's head size is {}, and on a GPU it must be 64 or 128. Choose another model, or set "
        "hardware.device = \"cpu\"",
        size);
  }
}

int choose_stages(const HardwareSettings& settings, int ranks, int layers) {
  int stages = std::min(ranks, layers);
  while (ranks % stages != 0) --stages;
  if (!settings.stages) return stages;
  if (*settings.stages > layers) {
    refuse("hardware.stages is {}, but the model has only {} layers. Use fewer stages; the other ranks become replicas",
           *settings.stages, layers);
  }
  if (ranks % *settings.stages != 0) {
    refuse(
        "hardware.stages is {0}, which does not divide the job's {1} rank(s). Start it with `mpirun -np {0}`, or "
        "change hardware.stages",
        *settings.stages, ranks);
  }
  return static_cast<int>(*settings.stages);
}

/// With m micro-batches, a step takes (m + stages - 1) * (tokens / m + overhead). This is the size at its minimum.
int64_t fastest_micro_batch(const Workload& workload, const Layout& layout) {
  const DeviceTraits traits = traits_of(layout.device);
  const int64_t tokens = divide_up(workload.step_tokens, layout.replicas);
  if (layout.stages == 1) return std::min(tokens, traits.micro_batch_tokens);
  const auto best = static_cast<int64_t>(std::sqrt(tokens * traits.overhead_tokens / (layout.stages - 1)));
  return std::clamp<int64_t>(std::min(best, tokens), 1, traits.micro_batch_tokens);
}

void size_micro_batches(int64_t tokens, const Workload& workload, Layout& layout) {
  const int64_t multiple = traits_of(layout.device).row_multiple;
  const int64_t needed = std::max(tokens, workload.longest_example);
  layout.micro_batch_tokens = tokens;
  layout.token_multiple = multiple == 1 ? 1 : round_up(divide_up(needed, most_token_counts), multiple);
  layout.token_capacity = round_up(needed, layout.token_multiple);
  layout.loss_chunk_tokens = round_up(std::min(loss_chunk_tokens, needed), layout.token_multiple);
}

std::vector<int64_t> stage_capacities(const HardwareSettings& settings, const Machines& machines, int stages) {
  const std::vector<int64_t>& limits = settings.memory_limits;
  if (limits.size() > 1 && limits.size() != machines.capacities.size()) {
    refuse("hardware.memory_limit lists {} sizes for {} ranks. Give one, or one for each rank", limits.size(),
           machines.capacities.size());
  }
  std::vector<int64_t> capacities(stages, INT64_MAX);
  for (size_t rank = 0; rank < machines.capacities.size(); ++rank) {
    const int64_t limit = limits.empty() ? INT64_MAX : limits[rank % limits.size()];
    capacities[rank % stages] = std::min({capacities[rank % stages], machines.capacities[rank], limit});
  }
  return capacities;
}

class Splitter {
 public:
  Splitter(const ModelSetup& model, const HardwareSettings& settings, Layout layout, std::vector<int64_t> capacities)
      : model_(model), retention_(settings.retention), layout_(std::move(layout)), capacities_(std::move(capacities)) {}

  /// Each further layer goes to the stage that is then least late, which is best since a stage's cost only grows.
  Plan split() const {
    std::vector<StagePlan> stages;
    std::vector<StagePlan> grown;
    for (int stage = 0; stage < layout_.stages; ++stage) {
      stages.push_back(plan_stage(stage, 1));
      grown.push_back(plan_stage(stage, 2));
    }
    for (int placed = layout_.stages; placed < model_.spec.layers; ++placed) {
      int best = 0;
      for (int stage = 1; stage < layout_.stages; ++stage) {
        if (cost(stage, grown[stage]) < cost(best, grown[best])) best = stage;
      }
      stages[best] = std::exchange(grown[best], plan_stage(best, grown[best].layers + 1));
    }
    return {layout_of(stages), stages};
  }

 private:
  Layout layout_of(const std::vector<StagePlan>& stages) const {
    Layout layout = layout_;
    for (const StagePlan& stage : stages) {
      layout.ranges.push_back(
          {static_cast<int>(layout.ranges.size()), static_cast<int>(layout.retention.size()), stage.layers});
      layout.retention.insert(layout.retention.end(), stage.recomputed, Retention::recompute);
      layout.retention.insert(layout.retention.end(), stage.layers - stage.recomputed, Retention::keep);
    }
    return layout;
  }

  StagePlan measure(int stage, int layers, int recomputed) const {
    std::vector<StagePlan> stages(layout_.stages);
    StagePlan& plan = stages[stage] = {layers, recomputed, 0, capacities_[stage]};
    plan.peak_bytes =
        count_stage_memory(model_, layout_of(stages), stage).used() + traits_of(layout_.device).reserved_bytes;
    return plan;
  }

  /// Recomputes as few layers as memory allows.
  StagePlan plan_stage(int stage, int layers) const {
    int least = retention_ == Retention::recompute ? layers : 0;
    int most = retention_ == Retention::keep ? 0 : layers;
    while (least < most) {
      const int middle = (least + most) / 2;
      if (measure(stage, layers, middle).peak_bytes <= capacities_[stage]) {
        most = middle;
      } else {
        least = middle + 1;
      }
    }
    return measure(stage, layers, least);
  }

  /// First the memory that is missing, then the weights that a token passes.
  std::pair<int64_t, int64_t> cost(int stage, const StagePlan& plan) const {
    int64_t layer = 0;
    for (const Product product : all_products) layer += model_.inputs(product) * model_.outputs(product);
    const int64_t head = stage + 1 == layout_.stages ? int64_t{model_.spec.vocabulary} * model_.spec.hidden : 0;
    return {std::max<int64_t>(0, plan.peak_bytes - plan.capacity_bytes),
            (2 * plan.layers + plan.recomputed) * layer + 2 * head};
  }

  const ModelSetup& model_;
  std::optional<Retention> retention_;
  Layout layout_;
  std::vector<int64_t> capacities_;
};

}  // namespace

Plan make_plan(const ModelSetup& model, const Workload& workload, const HardwareSettings& settings,
               const Machines& machines) {
  check_shapes(model, machines.device);
  if (settings.micro_batch_tokens.value_or(INT64_MAX) < workload.longest_example) {
    refuse(
        "hardware.micro_batch_tokens is {}, but the longest example has {} tokens. Raise it, or lower train.max_length",
        *settings.micro_batch_tokens, workload.longest_example);
  }
  const int ranks = static_cast<int>(machines.capacities.size());
  Layout layout;
  layout.device = machines.device;
  layout.stages = choose_stages(settings, ranks, model.spec.layers);
  layout.replicas = ranks / layout.stages;
  const std::vector<int64_t> capacities = stage_capacities(settings, machines, layout.stages);

  for (int64_t tokens = settings.micro_batch_tokens.value_or(fastest_micro_batch(workload, layout));; tokens /= 2) {
    size_micro_batches(tokens, workload, layout);
    Plan plan = Splitter(model, settings, layout, capacities).split();
    const auto full = std::ranges::find_if(
        plan.stages, [](const StagePlan& stage) { return stage.peak_bytes > stage.capacity_bytes; });
    if (full == plan.stages.end()) return plan;
    if (settings.micro_batch_tokens || tokens <= workload.longest_example) {
      refuse(
          "the job does not fit: stage {} needs {} for {} layers, and has {}. Add ranks, lower train.max_length or "
          "lora.rank, or leave [hardware] on \"auto\"",
          full - plan.stages.begin(), format_bytes(full->peak_bytes), full->layers, format_bytes(full->capacity_bytes));
    }
  }
}

std::string Plan::describe() const {
  std::string text = fmt::format("Split: {} stage(s) x {} replica(s), micro-batches of about {} tokens", layout.stages,
                                 layout.replicas, layout.micro_batch_tokens);
  for (const LayerRange& range : layout.ranges) {
    const StagePlan& stage = stages[range.stage];
    text += fmt::format("\n  stage {}: layers {}-{}{}, {} recomputed, {} of {}", range.stage, range.first,
                        range.first + range.count - 1, &range == &layout.ranges.back() ? " and the head" : "",
                        stage.recomputed, format_bytes(stage.peak_bytes), format_bytes(stage.capacity_bytes));
  }
  return text;
}

}  // namespace pptrain
