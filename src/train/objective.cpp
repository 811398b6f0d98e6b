#include "objective.hpp"

#include <numeric>

#include "pptrain/core/stop.hpp"

namespace pptrain {

/// The reference is the same model with its adapter switched off.
Objective::Preferences Objective::compare(std::span<const MicroBatch> micro_batches, int64_t examples,
                                          PassKind kind) const {
  std::vector<double> log_ratios = model_.stage().score(micro_batches, examples, {kind.training, false});
  const std::vector<double> own = model_.stage().score(micro_batches, examples, kind);
  std::ranges::transform(log_ratios, own, log_ratios.begin(), std::minus());
  world_.sum(log_ratios);
  Preferences found;
  for (int64_t chosen = 0; chosen < examples; chosen += 2) {
    const double margin = config_.train.dpo_beta * (log_ratios[chosen] - log_ratios[chosen + 1]);
    found.loss += std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
    const auto slope = static_cast<float>(config_.train.dpo_beta / (1 + std::exp(margin)));
    found.slopes.insert(found.slopes.end(), {slope, -slope});
  }
  if (!world_.is_root()) found.loss = 0;
  return found;
}

StageTotals Objective::train(const Examples& batch, int64_t step, double weight) const {
  std::vector<MicroBatch> micro_batches =
      pack(batch, model_.layout(), model_.replica(), random_key(config_.train.seed, "dropout").with(step));
  if (!batches_.course().pairs) return model_.stage().train(micro_batches, static_cast<float>(weight));
  // A pair's weight needs both its answers, which may lie in different micro-batches. So they first pass without a
  // gradient, with the same dropout.
  const Preferences preferences = compare(micro_batches, batch.size(), {true, true});
  for (MicroBatch& micro_batch : micro_batches) {
    for (const int32_t example : micro_batch.target_examples)
      micro_batch.target_weights.push_back(preferences.slopes[example]);
  }
  StageTotals totals = model_.stage().train(micro_batches, static_cast<float>(weight));
  totals.loss = preferences.loss;
  return totals;
}

std::optional<Evaluation> Objective::evaluate(bool adapted) const {
  std::vector<double> batch_losses;
  int64_t terms = 0;
  for (int64_t index = 0; index < batches_.course().eval_batches; ++index) {
    const Examples batch = batches_.for_evaluation(index);
    const std::vector<MicroBatch> micro_batches = pack(batch, model_.layout(), model_.replica(), {});
    const PassKind kind{false, adapted};
    const double own = batches_.course().pairs ? compare(micro_batches, batch.size(), kind).loss
                                               : model_.stage().evaluate(micro_batches, kind);
    std::array sums{own, stop_requested() ? 1.0 : 0.0};
    world_.sum(sums);
    if (sums[1] > 0) return std::nullopt;
    batch_losses.push_back(sums[0]);
    terms += terms_of(batch);
  }
  return Evaluation{std::reduce(batch_losses.begin(), batch_losses.end()) / static_cast<double>(terms),
                    batches_.losses_by_set(batch_losses)};
}

}  // namespace pptrain
