#include "pptrain/train/evaluate.hpp"

#include <iostream>

#include "objective.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/runtime/stored_adapter.hpp"

namespace pptrain {
namespace {

/// A test file is not blended with the share that was held out of the training data.
double headline_loss(const Evaluation& found, const Dataset& dataset) {
  double sum = 0;
  double loss_count = 0;
  for (const NamedSet& set : dataset.sets) {
    const auto loss = std::ranges::find(found.by_set, set.name, &SetLosses::value_type::first);
    if (loss == found.by_set.end() || set.train.end > set.train.begin) continue;
    const auto own = static_cast<double>(dataset.has_pairs() ? set.eval.end - set.eval.begin
                                                             : dataset.eval.targets_in(set.eval.begin, set.eval.end));
    sum += own * loss->second;
    loss_count += own;
  }
  return loss_count > 0 ? sum / loss_count : found.loss;
}

}  // namespace

void evaluate_adapter(World& world, const Config& given, const AdapterChoice& adapter,
                      const std::optional<ExactMatchSettings>& generated) {
  const StoredAdapter stored(given, world, adapter);
  const Config& config = stored.config();
  LoadedModel model(world, config);
  const Batches batches(world, config, model.files(), model.setup().spec.vocabulary, {}, DataUse::evaluation);
  if (batches.run_shape().eval_batches == 0) {
    refuse(
        "the config has no evaluation data. Add --set eval_data.path=FILE, or set data.eval_fraction before training");
  }
  world.guard([&] {
    std::optional<ExactMatch> matching;
    if (generated) matching.emplace(world, config, adapter, model, batches.dataset(), *generated);
    const Workload& workload = batches.run_shape().workload;
    stored.load(model, matching ? matching->request(workload) : model.request(workload));
    Objective objective(world, config, model, batches);
    if (batches.run_shape().pairs && starts_from_reference(given)) {
      const StartingAdapter reference(world, given, model.setup().spec);
      if (!reference.spec().has_form_of(model.setup().adapter)) {
        refuse(
            "lora.init_from, which is DPO's reference, has another rank, alpha or layers than the adapter. Use the "
            "config that trained it, or train.dpo_reference = \"base\"");
      }
      reference.write_to(model.exchange());
      objective.freeze_reference();
    }
    model.starting_adapter().write_to(model.exchange());
    const Evaluation found = objective.evaluate(adapter.applied).value();
    if (!std::isfinite(found.loss)) fail("the evaluation loss is not finite. Check the weights for NaN");
    const Json matches = matching ? matching->run() : Json::object();
    if (!world.is_root()) return;
    Json row{{"eval_loss", found.loss}};
    if (found.by_set.size() > 1) {
      row = {{"eval_loss", headline_loss(found, batches.dataset())},
             {"eval_losses", std::map(found.by_set.begin(), found.by_set.end())}};
    }
    row.update(matches);
    std::cout << row << std::endl;
  });
}

}  // namespace pptrain
