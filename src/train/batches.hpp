#pragma once

#include "pptrain/comm/world.hpp"
#include "pptrain/data/dataset.hpp"
#include "pptrain/data/steps.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

/// The numbers that follow from the data. All ranks have them.
struct Course {
  int64_t steps = 0;
  int64_t eval_every = 0;
  int64_t eval_batches = 0;  ///< 0 without evaluation data
  Workload workload;
};

/// The data of a job. Only rank 0 reads it, and it sends each batch to the others.
class Batches {
 public:
  Batches(const World& world, const Config& config, ModelFiles& files, int vocabulary);

  const Course& course() const { return course_; }
  /// On rank 0.
  const auto& identity() const { return dataset_.identity; }
  Examples for_step(int64_t step);
  Examples for_evaluation(int64_t index) const;

 private:
  Examples shared(Examples batch) const;

  const World& world_;
  Dataset dataset_;
  std::optional<StepPlan> steps_;
  Course course_;
};

}  // namespace pptrain
