#pragma once

#include "pptrain/pipeline/stage_memory.hpp"
#include "pptrain/plan/plan.hpp"
#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// How many of some layers have each RecomputePolicy.
struct RecomputeCounts {
  int kept = 0;
  int recomputed = 0;
  int offloaded = 0;

  /// One layer takes the next policy. All are recomputed before any is offloaded.
  RecomputeCounts more_frugal() const;
  /// Layer by layer, for one range.
  std::vector<RecomputePolicy> policies() const;
  bool operator==(const RecomputeCounts&) const = default;
};

/// What one stage does with its layers.
struct StageChoice {
  std::vector<LayerRange> ranges;  ///< one for each chunk
  RecomputeCounts counts{};
  int options = 0;   ///< an index into CostModel::memory_options()
  int streamed = 0;  ///< layers

  int stage() const { return ranges[0].stage; }
  int layer_count() const;
  /// Spread evenly, so that each copy also hides behind the layers that stay on the device.
  std::vector<int> streamed_layers() const;
  /// For each range. Early ranges hold the most micro-batches, so they get the most frugal layers.
  std::vector<RecomputeCounts> counts_by_range() const;
};

/// The memory and time of any stage of one candidate layout, fast enough to search on. It builds each kind of layer
/// against a counter, and asks it for its size and its cost.
class CostModel {
 public:
  /// `candidate` lacks only the ranges, the recompute policies and the memory options.
  CostModel(const PlanRequest& request, Layout candidate);

  const Layout& candidate() const { return candidate_; }
  /// From the fastest to the most frugal, as far as the settings allow.
  const std::vector<MemoryOptions>& memory_options() const { return memory_options_; }
  /// What the settings allow of: all layers kept, all recomputed, and all offloaded that can be.
  std::vector<RecomputeCounts> uniform_policies(int layers, int options) const;
  /// How a stage deals its layers out to its chunks.
  std::vector<int> range_sizes(int stage, int layers) const;
  /// Then it does not matter which layers a stage gets.
  bool all_layers_cost_the_same() const { return all_layers_cost_the_same_; }

  int64_t arena_bytes(const StageChoice& choice) const;
  int64_t peak_bytes(const StageChoice& choice) const;
  int64_t host_bytes(const StageChoice& choice) const;
  int64_t streamed_bytes(const StageChoice& choice) const { return streamed_bytes(choice, {.count = INT32_MAX}); }

  /// For one micro-batch, forward and backward.
  double seconds(const StageChoice& choice) const;
  std::vector<RangeCost> range_costs(const StageChoice& choice) const;
  /// Of plain 1F1B, if every stage were the slowest.
  double step_seconds(double slowest_stage_seconds) const;
  /// Of the schedule's own action lists. `ranges` are in the model's order.
  double step_seconds(std::span<const RangeCost> ranges) const;
  int64_t micro_batches() const { return micro_batches_; }

 private:
  /// A number for each layer, which it sums over any of their ranges at once.
  class LayerSums {
   public:
    void push_back(int64_t value) { sums_.push_back(sums_.back() + value); }
    int64_t over(int first, int count) const { return sums_[first + count] - sums_[first]; }
    /// Over the last `count` layers of a range.
    int64_t over_last(const LayerRange& range, int count) const {
      return over(range.first + range.count - count, count);
    }
    int64_t total() const { return sums_.back(); }
    bool is_uniform() const;

   private:
    std::vector<int64_t> sums_{0};
  };
  struct Bytes {
    int64_t scratch = 0;  ///< what every stage has
    int64_t head = 0;
    int64_t slot = 0;
    int64_t stream = 0;
    LayerNeeds largest;
    LayerSums resident;  ///< weights, cache and adapter
    LayerSums on_host;   ///< the optimizer's state
    LayerSums matrices;  ///< the part of `resident` that can be streamed
    LayerSums always_saved;
    LayerSums activations;  ///< that one micro-batch saves
  };
  /// Whole numbers, so that equal layers give equal sums wherever they lie.
  struct Nanoseconds {
    LayerSums forward;
    LayerSums backward;
    LayerSums recompute;
    int64_t head = 0;
  };

  void size_micro_batches();
  void count(const MemoryOptions& options);
  int64_t find_attention_length() const;
  RingSizes rings_of(const StageChoice& choice, size_t chunk) const;
  int64_t streamed_bytes(const StageChoice& choice, const LayerRange& range) const;
  /// Of what passes from one layer to the next.
  int64_t activation_bytes() const;
  double copy_seconds() const;
  double host_copy_seconds(int64_t bytes) const;
  /// Replicas sum their gradients.
  double seconds_between_steps() const;

  const PlanRequest& request_;
  Layout candidate_;
  std::vector<MemoryOptions> memory_options_;
  std::vector<int> representatives_;
  int64_t micro_batches_ = 0;                    ///< of one replica in a step
  int64_t tokens_ = 0;                           ///< in each of them
  std::vector<Bytes> bytes_;                     ///< by memory options
  std::vector<std::vector<Nanoseconds>> times_;  ///< by memory options and stage
  int64_t gradient_bytes_ = 0;                   ///< of the whole model
  int head_layers_ = 0;                          ///< that take as long as the head
  bool all_layers_cost_the_same_ = true;
};

/// Every layout that the settings allow, without ranges, in the order of preference among equally fast ones.
std::vector<Layout> candidate_layouts(const PlanRequest& request);
/// The same candidate with more chunks, as far as the settings leave that open.
std::vector<Layout> interleaved_candidates(const PlanRequest& request, Layout candidate);
std::vector<MemoryOptions> list_memory_options(const PlanRequest& request, const Layout& candidate);
/// The smallest of the stage's replicas, within hardware.memory_limit.
int64_t capacity_of(const PlanRequest& request, const Layout& candidate, int stage);
Speed speed_of(const PlanRequest& request, const Layout& candidate, int stage);

}  // namespace pptrain
