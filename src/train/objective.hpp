#pragma once

#include "batches.hpp"
#include "pptrain/runtime/loaded_model.hpp"

namespace pptrain {

struct Evaluation {
  double loss = 0;
  SetLosses by_set;  ///< on rank 0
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
};

/// What a run minimizes: the mean loss of its targets or, on preference pairs, DPO's. All ranks make each call.
class Objective {
 public:
  Objective(const World& world, const Config& config, LoadedModel& model, const Batches& batches)
      : world_(world), config_(config), model_(model), batches_(batches) {}

  /// From here on, DPO's reference is the adapter as it is now, and not the model without one.
  void freeze_reference() { reference_ = model_.stage().adapter().parameters().snapshot(model_.backend()); }
  /// How many losses the mean is over: one for each target, or for each pair.
  int64_t loss_count_of(const Examples& batch) const {
    return batches_.run_shape().pairs ? batch.size() / 2 : batch.targets();
  }
  /// Returns this rank's share of the summed losses, and leaves that sum's gradient, times `weight`, in the stage.
  StageTotals train(const StepBatch& batch, double weight, const Int8Choice& int8_choice,
                    const NextStep& next_step) const;
  /// Empty if a stop was requested.
  std::optional<Evaluation> evaluate(bool adapted = true);

 private:
  struct Preferences {
    double loss = 0;
    std::vector<float> slopes;  ///< the derivative of DPO's loss by each example's cross-entropy
  };
  /// From this rank's share of each example's loss, without and with the adapter.
  Preferences compare(std::span<const double> reference, std::span<const double> own) const;
  std::vector<double> score_reference(std::span<const MicroBatch> micro_batches, int64_t examples,
                                      const Int8Choice& int8_choice) const;
  double evaluate_pairs(int64_t index, std::span<const MicroBatch> micro_batches, int64_t examples,
                        const PassOptions& options);

  const World& world_;
  const Config& config_;
  LoadedModel& model_;
  const Batches& batches_;
  std::optional<ParameterSnapshot> reference_;
  std::vector<std::vector<double>> eval_references_;  ///< by batch; they never change
};

}  // namespace pptrain
