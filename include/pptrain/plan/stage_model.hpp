#pragma once

#include "pptrain/plan/plan.hpp"
#include "pptrain/schedule/schedule.hpp"

namespace pptrain {

/// What one stage does with its layers.
struct StageChoice {
  int layers = 0;
  /// Each rung makes one more layer more frugal: all become cheap, then all recomputed, then all but each range's first
  /// offloaded.
  int rung = 0;
  int memory_options = 0;  ///< an index into StageModel::economies()

  int count(RecomputePolicy recompute) const;
};

/// One of a stage's ranges.
struct RangeChoice {
  int index = 0;  ///< in Layout::ranges
  int layers = 0;
  std::array<int, 4> counts{};  ///< by RecomputePolicy

  int count(RecomputePolicy recompute) const { return counts[static_cast<size_t>(recompute)]; }
  std::vector<RecomputePolicy> recompute() const;
};

/// The memory and time of any stage, at one micro-batch size and one number of stages, fast enough to search on.
/// Its bytes are those of the real parts, built against a counter.
class StageModel {
 public:
  /// `frame` is a layout that lacks only the ranges, the retention and the economies.
  StageModel(const PlanRequest& request, Layout frame);

  const Layout& frame() const { return frame_; }
  /// From the fastest to the most frugal, as far as the settings allow.
  const std::vector<MemoryOptions>& memory_options() const { return economies_; }
  /// The first and the last that the settings and the economy allow.
  std::pair<int, int> rungs(int layers, int memory_options) const;

  /// Early ranges hold the most micro-batches, so they get the most frugal layers.
  std::vector<RangeChoice> ranges(int stage, const StageChoice& choice) const;

  int64_t arena_bytes(int stage, const StageChoice& choice) const;
  int64_t peak_bytes(int stage, const StageChoice& choice) const;
  int64_t host_bytes(int stage, const StageChoice& choice) const;

  /// For one micro-batch, forward and backward.
  double seconds(int stage, const StageChoice& choice, const Speed& speed) const;
  RangeCost cost(const RangeChoice& range, int memory_options, const Speed& speed) const;
  /// Of plain 1F1B, if every stage were the slowest.
  double step_seconds(double slowest_stage_seconds) const;
  /// Of the schedule's own action lists. `ranges` are in the model's order.
  double step_seconds(std::span<const RangeCost> ranges) const;
  int64_t micro_batches() const { return micro_batches_; }

 private:
  struct Parts {
    int64_t fixed;
    int64_t layer;       ///< weights and adapter
    int64_t layer_host;  ///< optimizer state
    int64_t head;
    int64_t slot;
    int64_t hidden_state;
    int64_t cheap;
    int64_t costly;  ///< the other activations
  };
  Parts count_parts(const MemoryOptions& memory_options) const;
  int64_t embedding_bytes(int stage) const;
  double copy_seconds() const;
  double summing_seconds() const;

  const PlanRequest& request_;
  Layout frame_;
  std::vector<MemoryOptions> economies_;
  std::vector<Parts> parts_;
  int64_t micro_batches_;  ///< of one replica in a step
  double tokens_;          ///< in each of them
  double weights_ = 0;     ///< of a layer, as are the next
  double widths_ = 0;      ///< the products' inputs and outputs
  double down_weights_;
  double trained_weights_ = 0;
  int head_layers_ = 0;  ///< that take as long as the head
};

/// Every frame that the settings allow, in the order of preference among equally fast ones.
std::vector<Layout> candidate_frames(const PlanRequest& request);
/// The same frame with more chunks, as far as the settings leave that open.
std::vector<Layout> interleaved_frames(const PlanRequest& request, Layout frame);
/// The smallest of the stage's replicas, within hardware.memory_limit.
int64_t capacity_of(const PlanRequest& request, const Layout& frame, int stage);
Speed speed_of(const PlanRequest& request, const Layout& frame, int stage);

}  // namespace pptrain
