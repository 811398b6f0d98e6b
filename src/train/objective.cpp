#include "objective.hpp"

#include <numeric>

#include "pptrain/base/stop.hpp"

namespace pptrain {

Objective::Preferences Objective::compare(std::span<const double> reference, std::span<const double> own) const {
  std::vector<double> log_ratios(own.size());
  std::ranges::transform(reference, own, log_ratios.begin(), std::minus());
  world_.sum(log_ratios);
  Preferences found;
  for (size_t chosen = 0; chosen < own.size(); chosen += 2) {
    const double margin = config_.train.dpo_beta * (log_ratios[chosen] - log_ratios[chosen + 1]);
    found.loss += std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
    const auto slope = static_cast<float>(config_.train.dpo_beta / (1 + std::exp(margin)));
    found.slopes.insert(found.slopes.end(), {slope, -slope});
  }
  if (!world_.is_root()) found.loss = 0;
  return found;
}

/// A frozen adapter takes the trained one's place for the pass, so that it needs no device memory.
std::vector<double> Objective::score_reference(std::span<const MicroBatch> micro_batches, int64_t examples,
                                               const Int8Choice& int8_choice) const {
  Stage& stage = model_.stage();
  if (!reference_) return stage.score(micro_batches, examples, {.int8_choice = int8_choice});
  const auto use = [&](const ParameterSnapshot& adapter) {
    stage.adapter().parameters().restore(model_.backend(), adapter);
    stage.refresh_adapter();
  };
  const ParameterSnapshot trained = stage.adapter().parameters().snapshot(model_.backend());
  use(*reference_);
  std::vector<double> losses =
      stage.score(micro_batches, examples, {.adapter = &stage.adapter(), .int8_choice = int8_choice});
  use(trained);
  return losses;
}

StageTotals Objective::train(const StepBatch& batch, double weight, const Int8Choice& int8_choice,
                             const NextStep& next_step) const {
  const PassOptions options{.adapter = &model_.stage().adapter(), .dropout = true, .int8_choice = int8_choice};
  if (!batches_.run_shape().pairs)
    return model_.stage().train(batch.micro_batches, options, static_cast<float>(weight), next_step);
  // A pair's weight needs both its answers, which may lie in different micro-batches. So they first pass without a
  // gradient, with the same dropout.
  std::vector<MicroBatch> micro_batches = batch.micro_batches;
  const int64_t examples = batch.examples.size();
  const std::vector<double> reference = score_reference(micro_batches, examples, int8_choice);
  const Preferences preferences = compare(reference, model_.stage().score(micro_batches, examples, options));
  for (MicroBatch& micro_batch : micro_batches) {
    for (const int32_t example : micro_batch.target_examples)
      micro_batch.target_weights.push_back(preferences.slopes[example]);
  }
  StageTotals totals = model_.stage().train(micro_batches, options, static_cast<float>(weight), next_step);
  totals.loss = preferences.loss;
  return totals;
}

double Objective::evaluate_pairs(int64_t index, std::span<const MicroBatch> micro_batches, int64_t examples,
                                 const PassOptions& options) {
  if (index == std::ssize(eval_references_)) eval_references_.push_back(score_reference(micro_batches, examples, {}));
  return compare(eval_references_[index], model_.stage().score(micro_batches, examples, options)).loss;
}

std::optional<Evaluation> Objective::evaluate(bool adapted) {
  const PassOptions options{.adapter = adapted ? &model_.stage().adapter() : nullptr};
  std::vector<double> batch_losses;
  int64_t loss_count = 0;
  for (int64_t index = 0; index < batches_.run_shape().eval_batches; ++index) {
    const Examples batch = batches_.for_evaluation(index);
    const std::vector<MicroBatch> micro_batches = pack(batch, model_.layout(), model_.replica(), {});
    const double own = batches_.run_shape().pairs ? evaluate_pairs(index, micro_batches, batch.size(), options)
                                                  : model_.stage().evaluate(micro_batches, options);
    std::array sums{own, stop_requested() ? 1.0 : 0.0};
    world_.sum(sums);
    if (sums[1] > 0) {
      eval_references_.clear();  // a stop cuts a pass short
      return std::nullopt;
    }
    batch_losses.push_back(sums[0]);
    loss_count += loss_count_of(batch);
  }
  return Evaluation{std::reduce(batch_losses.begin(), batch_losses.end()) / static_cast<double>(loss_count),
                    batches_.losses_by_set(batch_losses)};
}

}  // namespace pptrain
