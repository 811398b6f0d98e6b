#include "objective.hpp"

#include <numeric>

#include "pptrain/base/stop.hpp"

namespace pptrain {

Figures Preferences::figures() const {
  if (pairs == 0) return {};
  return {{"reward_accuracy", correct / pairs},
          {"reward_margin", margin / pairs},
          {"chosen_logp", chosen_logp / pairs},
          {"rejected_logp", rejected_logp / pairs}};
}

std::vector<float> Objective::compare(std::span<const double> reference, std::span<const double> own,
                                      Preferences& sums) const {
  std::vector<float> slopes;
  for (size_t chosen = 0; chosen < std::min(reference.size(), own.size()); chosen += 2) {
    const size_t rejected = chosen + 1;
    const double margin =
        config_.train.dpo_beta * ((reference[chosen] - own[chosen]) - (reference[rejected] - own[rejected]));
    sums.pairs += 1;
    sums.loss += std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
    sums.correct += margin > 0 ? 1 : 0;
    sums.margin += margin;
    sums.chosen_logp -= own[chosen];
    sums.rejected_logp -= own[rejected];
    const auto slope = static_cast<float>(config_.train.dpo_beta / (1 + std::exp(margin)));
    slopes.insert(slopes.end(), {slope, -slope});
  }
  return slopes;
}

std::vector<double> Objective::score(std::span<const MicroBatch> micro_batches, int64_t examples,
                                     const PassOptions& options) const {
  std::vector<double> losses = model_.stage().score(micro_batches, examples, options);
  losses.push_back(stop_requested() ? 1 : 0);
  world_.sum(losses);
  losses.resize(losses.back() > 0 ? 0 : examples);
  return losses;
}

/// A frozen adapter takes the trained one's place for the pass, so that it needs no device memory.
std::vector<double> Objective::score_reference(const Examples& batch, std::span<const uint8_t> int8_choice) const {
  if (!reference_) return score(packed(batch), batch.size(), {.int8_choice = int8_choice});
  const auto use = [&](const ParameterSnapshot& adapter) {
    model_.adapter().parameters().restore(model_.backend(), adapter);
    model_.stage().refresh_adapter(model_.index());
  };
  const ParameterSnapshot trained = model_.adapter().parameters().snapshot(model_.backend());
  use(*reference_);
  std::vector<double> losses =
      score(packed(batch), batch.size(), {.adapter = &model_.adapter(), .int8_choice = int8_choice});
  use(trained);
  return losses;
}

std::vector<double> Objective::remembered_reference(const Examples& batch, std::span<const uint8_t> int8_choice) {
  reference_losses_.resize(std::max<size_t>(reference_losses_.size(), std::ranges::max(batch.ids) + 1));
  std::vector<double> losses;
  std::vector<int64_t> unknown;
  for (const int64_t id : batch.ids) {
    if (reference_losses_[id] == 0) unknown.push_back(std::ssize(losses));
    losses.push_back(reference_losses_[id]);
  }
  if (unknown.empty()) return losses;
  const std::vector<double> found = score_reference(batch.select(unknown), int8_choice);
  for (size_t i = 0; i < found.size(); ++i) {
    losses[unknown[i]] = found[i];
    if (std::isfinite(found[i])) reference_losses_[batch.ids[unknown[i]]] = found[i];
  }
  return losses;
}

void Objective::weigh_targets(StepBatch& batch, const PassOptions& options) {
  if (!batches_.run_shape().pairs) return;
  // A pair's weight needs both its answers, which may lie in different micro-batches. So they first pass without a
  // gradient, with the same dropout.
  const std::vector<double> reference = remembered_reference(batch.examples, options.int8_choice);
  std::vector<float> slopes =
      compare(reference, score(batch.micro_batches, batch.examples.size(), options), batch.preferences.emplace());
  slopes.resize(batch.examples.size());  // after a stop there are none, and the step will be abandoned
  for (MicroBatch& micro_batch : batch.micro_batches) {
    micro_batch.target_weights.clear();
    for (const int32_t example : micro_batch.target_examples) micro_batch.target_weights.push_back(slopes[example]);
  }
}

double Objective::evaluate_pairs(int64_t index, const Examples& batch, const PassOptions& options, Preferences& sums) {
  if (index == std::ssize(eval_references_)) eval_references_.push_back(score_reference(batch, {}));
  sums.loss = 0;
  compare(eval_references_[index], score(packed(batch), batch.size(), options), sums);
  return world_.is_root() ? sums.loss : 0;
}

std::optional<Evaluation> Objective::evaluate(bool adapted) {
  const PassOptions options{.adapter = adapted ? &model_.adapter() : nullptr};
  std::vector<double> batch_losses;
  double loss_count = 0;
  Preferences preferences;
  for (int64_t index = 0; index < batches_.run_shape().eval_batches; ++index) {
    const Examples batch = batches_.for_evaluation(index);
    const double own = batches_.run_shape().pairs ? evaluate_pairs(index, batch, options, preferences)
                                                  : model_.stage().evaluate(packed(batch), options);
    std::array sums{own, stop_requested() ? 1.0 : 0.0};
    world_.sum(sums);
    if (sums[1] > 0) {
      eval_references_.clear();  // a stop cuts a pass short
      return std::nullopt;
    }
    batch_losses.push_back(sums[0]);
    loss_count += loss_count_of(batch);
  }
  Evaluation found{std::reduce(batch_losses.begin(), batch_losses.end()) / loss_count,
                   batches_.losses_by_set(batch_losses), preferences.figures()};
  for (auto& [name, mean] : found.figures) name.insert(0, "eval_");
  return found;
}

}  // namespace pptrain
