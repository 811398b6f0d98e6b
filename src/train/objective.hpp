#pragma once

#include "batches.hpp"
#include "pptrain/run/metrics.hpp"
#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

struct Evaluation {
  double loss = 0;
  SetLosses by_set;  ///< on rank 0
  Figures figures;   ///< of preference pairs
};

/// Sums over some preference pairs. An answer's reward is beta times the log of how much likelier it has become.
struct Preferences {
  double pairs = 0;
  double loss = 0;
  double correct = 0;  ///< pairs whose chosen answer has the higher reward
  double margin = 0;   ///< between the two rewards
  double chosen_logp = 0;
  double rejected_logp = 0;

  /// The means, apart from the loss's.
  Figures figures() const;
};

/// Whether DPO's reference is the model with lora.init_from.
inline bool starts_from_reference(const Config& config) {
  return config.lora.init_from && !config.train.dpo_against_base;
}

/// A step's examples, and this replica's micro-batches of them.
struct StepBatch {
  int64_t step;
  Examples examples;
  std::vector<MicroBatch> micro_batches;
  std::optional<Preferences> preferences{};
};

/// What the pipeline needs to add one step's gradient to an adapter.
struct TrainingStep {
  std::span<const MicroBatch> micro_batches;
  PassOptions options;
  float target_weight;
};

/// What a run minimizes: the mean loss of its targets or, on preference pairs, DPO's. All ranks make each call.
class Objective {
 public:
  Objective(const World& world, const Config& config, LoadedModel& model, const Batches& batches)
      : world_(world), config_(config), model_(model), batches_(batches) {}

  /// From here on, DPO's reference is the adapter as it is now, and not the model without one.
  void freeze_reference() { reference_ = model_.adapter().parameters().snapshot(model_.backend()); }
  /// The reference's loss on each training answer, by its id; 0 until a step has needed it.
  std::vector<double>& reference_losses() { return reference_losses_; }
  /// How many losses the mean is over: one for each target, or for each pair.
  double loss_count_of(const Examples& batch) const {
    return static_cast<double>(batches_.run_shape().pairs ? batch.size() / 2 : batch.targets());
  }
  /// For pairs, it finds the batch's loss, and weighs the targets so that their gradient is that loss's.
  void weigh_targets(StepBatch& batch, const PassOptions& options);
  /// Empty if a stop was requested.
  std::optional<Evaluation> evaluate(bool adapted = true);

 private:
  /// Each example's loss, on all ranks. Empty if a stop has cut the pass short.
  std::vector<double> score(std::span<const MicroBatch> micro_batches, int64_t examples,
                            const PassOptions& options) const;
  std::vector<double> score_reference(const Examples& batch, std::span<const uint8_t> int8_choice) const;
  std::vector<double> remembered_reference(const Examples& batch, std::span<const uint8_t> int8_choice);
  /// Adds the pairs to `sums`, and returns the derivative of their loss by each example's cross-entropy.
  std::vector<float> compare(std::span<const double> reference, std::span<const double> own, Preferences& sums) const;
  /// The batch's summed loss, on rank 0.
  double evaluate_pairs(int64_t index, const Examples& batch, const PassOptions& options, Preferences& sums);
  std::vector<MicroBatch> packed(const Examples& batch) const {
    return pack(batch, model_.layout(), model_.replica(), {});
  }

  const World& world_;
  const Config& config_;
  LoadedModel& model_;
  const Batches& batches_;
  std::optional<ParameterSnapshot> reference_;
  std::vector<double> reference_losses_;
  std::vector<std::vector<double>> eval_references_;  ///< by batch; they never change
};

}  // namespace pptrain
