#pragma once

#include "pptrain/comm/world.hpp"
#include "pptrain/data/dataset.hpp"
#include "pptrain/data/steps.hpp"
#include "pptrain/plan/plan.hpp"
#include "pptrain/run/identity.hpp"

namespace pptrain {

/// The numbers that follow from the data. All ranks have them.
struct RunShape {
  int64_t steps = 0;
  int64_t eval_every = 0;
  int64_t eval_batches = 0;  ///< 0 without evaluation data
  Workload workload;
  bool pairs = false;          ///< then each chosen answer in a batch is followed by its rejected one
  int64_t epoch_examples = 0;  ///< a pair counts as two
  double learning_rate = 0;
};

/// The mean loss of each set that is evaluated, by its name.
using SetLosses = std::vector<std::pair<std::string, double>>;

/// The data of a job. Only rank 0 reads it, and it sends each batch to the others.
class Batches {
 public:
  /// It shares the examples of `earlier`, a run of the same sweep, if it would read the same ones.
  Batches(const World& world, const Config& config, ModelFiles& files, int vocabulary, const StoredRun& stored,
          DataUse use = DataUse::training, const Batches* earlier = nullptr);

  const RunShape& run_shape() const { return run_shape_; }
  /// On rank 0: the config, with the automatic values of the batch, the run's length and the rate filled in.
  const Config& settled_config() const { return settled_; }
  /// On rank 0.
  const auto& identity() const { return dataset_->identity; }
  /// On rank 0.
  const Dataset& dataset() const { return *dataset_; }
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

  bool has_data_for(const Config& config, const Identity& stored) const;
  void plan_evaluation();
  Examples shared(Examples batch) const;

  const World& world_;
  std::shared_ptr<const Dataset> dataset_;
  Config settled_;
  std::optional<StepPlan> steps_;
  std::vector<EvalBatch> eval_batches_;
  RunShape run_shape_;
};

}  // namespace pptrain
