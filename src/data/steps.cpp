#include "pptrain/data/steps.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace pptrain {
namespace {

// docs/tuning.md has the study behind these.
constexpr int64_t least_steps_in_epoch = 50;
constexpr int64_t wanted_steps = 150;

int64_t most_automatic_epochs(const ExampleSource& examples) {
  const bool are_pairs = halves_of(examples.select(std::vector<int64_t>{0})[0]).size() == 2;
  return are_pairs ? 1 : 4;
}

int64_t nearest_power_of_two(double value, int64_t least) {
  return std::clamp(int64_t{1} << std::llround(std::log2(std::max(value, 1.0))), least, largest_automatic_step);
}

/// The batch and the number of steps both grow with the square root of the data, so neither runs short.
double balanced_batch(int64_t epoch_tokens) { return 8 * std::sqrt(static_cast<double>(epoch_tokens)); }

// Our own Fisher-Yates: std::shuffle differs between standard libraries.
void shuffle_in_place(std::vector<int64_t>& order, RandomKey key) {
  for (int64_t i = std::ssize(order) - 1; i > 0; --i) std::swap(order[i], order[key.with(i).bits % (i + 1)]);
}

}  // namespace

int64_t mean_epoch_tokens(const ExampleSource& examples, const std::vector<WeightedRange>& sets) {
  double tokens = 0;
  for (const auto& [begin, end, weight] : sets) tokens += weight * static_cast<double>(examples.tokens_in(begin, end));
  return std::max<int64_t>(1, std::llround(tokens));
}

int64_t automatic_tokens_per_step(int64_t epoch_tokens) {
  return nearest_power_of_two(
      std::min(balanced_batch(epoch_tokens), static_cast<double>(epoch_tokens) / least_steps_in_epoch), 64);
}

int64_t first_tokens_per_step(int64_t epoch_tokens) { return nearest_power_of_two(balanced_batch(epoch_tokens), 512); }

std::vector<int64_t> shuffled_order(int64_t count, RandomKey key) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  shuffle_in_place(order, key);
  return order;
}

StepPlan::StepPlan(const ExampleSource& examples, const TrainSettings& settings, std::vector<WeightedRange> sets)
    : examples_(examples),
      settings_(settings),
      sets_(sets.empty() ? std::vector{WeightedRange{0, examples.size()}} : std::move(sets)),
      tokens_per_step_(
          settings.tokens_per_step.value_or(automatic_tokens_per_step(mean_epoch_tokens(examples, sets_)))),
      steps_(settings.steps.value_or(0)),
      current_(plan_epoch(0, 0)) {
  if (settings.steps) return;
  epochs_ = settings.epochs.value_or(
      std::min(divide_up(wanted_steps, std::ssize(current_.step_ends)), most_automatic_epochs(examples)));
  for (int epoch = 0; epoch < epochs_; ++epoch) {
    const double share = std::min(1.0, epochs_ - epoch);
    const auto steps = static_cast<double>(plan_epoch(epoch, 0).step_ends.size());
    steps_ += std::max<int64_t>(1, std::llround(share * steps));
  }
}

int64_t StepPlan::most_tokens() const {
  const int64_t limit = settings_.examples_per_step ? *settings_.examples_per_step * examples_.longest()
                                                    : std::max(tokens_per_step_, examples_.longest());
  int64_t epoch = 0;
  for (const auto& [begin, end, weight] : sets_)
    epoch += std::llround(std::ceil(weight)) * examples_.tokens_in(begin, end);
  return std::min(limit, epoch);
}

// Epochs go round a set one after another, so a weight with a fraction favours no example in the long run.
std::vector<int64_t> StepPlan::members_of(int64_t epoch) const {
  std::vector<int64_t> members;
  for (const auto& [begin, end, weight] : sets_) {
    const int64_t size = end - begin;
    const int64_t count = std::max<int64_t>(1, std::llround(weight * static_cast<double>(size)));
    const bool spread = settings_.shuffle && count % size != 0;
    const auto round = shuffled_order(spread ? size : 0, random_key(settings_.seed, "mixture").with(begin));
    for (int64_t turn = epoch * count; turn < (epoch + 1) * count; ++turn) {
      members.push_back(begin + (spread ? round[turn % size] : turn % size));
    }
  }
  return members;
}

StepPlan::Epoch StepPlan::plan_epoch(int64_t index, int64_t steps_before) const {
  Epoch epoch{index, steps_before, members_of(index), {}};
  if (settings_.shuffle) shuffle_in_place(epoch.order, random_key(settings_.seed, "order").with(index));
  const int64_t room = settings_.examples_per_step.value_or(tokens_per_step_);
  int64_t filled = 0;
  for (int64_t place = 0; place < std::ssize(epoch.order); ++place) {
    const int64_t size = settings_.examples_per_step ? 1 : examples_.length_of(epoch.order[place]);
    if (filled > 0 && filled + size > room) {
      epoch.step_ends.push_back(place);
      filled = 0;
    }
    filled += size;
  }
  epoch.step_ends.push_back(std::ssize(epoch.order));
  return epoch;
}

Examples StepPlan::batch(int64_t step) {
  while (step > current_.steps_before + std::ssize(current_.step_ends)) {
    current_ = plan_epoch(current_.index + 1, current_.steps_before + std::ssize(current_.step_ends));
  }
  const int64_t within = step - 1 - current_.steps_before;
  const int64_t begin = within == 0 ? 0 : current_.step_ends[within - 1];
  return examples_.select(std::span(current_.order).subspan(begin, current_.step_ends[within] - begin));
}

}  // namespace pptrain
