#pragma once

#include "pptrain/comm/world.hpp"
#include "pptrain/data/dataset.hpp"
#include "pptrain/data/steps.hpp"
#include "pptrain/formats/checkpoint.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

/// The numbers that follow from the data. All ranks have them.
struct RunShape {
  int64_t steps = 0;
  int64_t eval_every = 0;
  int64_t eval_batches = 0;  ///< 0 without evaluation data
  Workload workload;
  bool pairs = false;  ///< then each chosen answer in a batch is followed by its rejected one
};

/// The mean loss of each set that is evaluated, by its name.
using SetLosses = std::vector<std::pair<std::string, double>>;

/// The data of a job. Only rank 0 reads it, and it sends each batch to the others.
class Batches {
 public:
  /// `stored` is the identity of the run that is continued, if there is one.
  Batches(const World& world, const Config& config, ModelFiles& files, int vocabulary, const Identity& stored,
          DataUse use = DataUse::training);

  const RunShape& run_shape() const { return run_shape_; }
  /// On rank 0.
  const auto& identity() const { return dataset_.identity; }
  /// On rank 0.
  const Dataset& dataset() const { return dataset_; }
  Examples for_step(int64_t step);
  Examples for_evaluation(int64_t index) const;
  /// On rank 0, from the summed loss of each evaluation batch.
  SetLosses losses_by_set(std::span<const double> batch_losses) const;

 private:
  /// No batch mixes sets.
  struct EvalBatch {
    const NamedSet* set;
    int64_t begin;
    int64_t end;
  };

  void plan_evaluation();
  Examples shared(Examples batch) const;

  const World& world_;
  Dataset dataset_;
  std::optional<StepPlan> steps_;
  std::vector<EvalBatch> eval_batches_;
  RunShape run_shape_;
};

}  // namespace pptrain
