#include "non_finite.hpp"

#include <cmath>
#include <numeric>

#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

constexpr size_t most_named = 8;

using Indices = std::vector<int64_t>;

Indices not_finite_among(const Indices& among, const World& world, LoadedModel& model, const Examples& batch,
                         bool adapted) {
  const Examples chosen = batch.select(among);
  std::vector<double> losses = model.stage().score(pack(chosen, model.layout(), model.replica(), {}), chosen.size(),
                                                   {.adapter = adapted ? &model.adapter() : nullptr});
  world.sum(losses);
  Indices found;
  for (size_t i = 0; i < among.size(); ++i) {
    if (!std::isfinite(losses[i])) found.push_back(among[i]);
  }
  return found;
}

/// Each is tried alone, since a NaN can spread to the examples that are packed beside it.
Indices find_culprits(const World& world, LoadedModel& model, const Examples& batch, const Indices& all) {
  Indices culprits;
  for (const int64_t suspect : not_finite_among(all, world, model, batch, true)) {
    if (!not_finite_among({suspect}, world, model, batch, true).empty()) culprits.push_back(suspect);
    if (culprits.size() == most_named) break;
  }
  return culprits;
}

std::string name_of_example(const Dataset& dataset, int64_t id) {
  const int64_t index = dataset.has_pairs() ? id / 2 : id;
  const NamedSet& set = *std::ranges::find_if(dataset.sets, [&](const NamedSet& own) { return index < own.train.end; });
  const bool one_for_each_record =
      set.files.size() == 1 && set.report.split == 0 && set.report.records == set.train.end - set.train.begin;
  if (one_for_each_record) return fmt::format("record {} of {}", index - set.train.begin + 1, set.files[0].string());
  return fmt::format("line {} of `pptrain data --text` (from {})", id + 1, set.source.path.string());
}

}  // namespace

std::string explain_non_finite(const World& world, LoadedModel& model, const Batches& batches, const Examples& batch) {
  Indices all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  const Indices culprits = find_culprits(world, model, batch, all);
  const bool frozen_fails = !culprits.empty() && !not_finite_among(culprits, world, model, batch, false).empty();
  if (!world.is_root()) return {};
  std::vector<std::string> names;
  for (const int64_t index : culprits.empty() ? all : culprits)
    names.push_back(name_of_example(batches.dataset(), batch.ids[index]));
  const std::string examples = list_some(names, most_named, ", ");
  if (frozen_fails) {
    return fmt::format(
        "The model gives no finite loss for {}, even without the adapter. Check the weights of model.path for NaN, or "
        "take out those examples",
        examples);
  }
  if (culprits.empty()) {
    return fmt::format("The step has {}, and each has a finite loss. Take them out, or lower optimizer.learning_rate",
                       examples);
  }
  return fmt::format(
      "The loss of {} is finite only without the adapter. Lower optimizer.learning_rate, or check lora.init_from for "
      "NaN",
      examples);
}

}  // namespace pptrain
