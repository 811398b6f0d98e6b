#include "pptrain/train/inference.hpp"

#include <iostream>
#include <numeric>

#include "objective.hpp"
#include "pptrain/architecture/base_model.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/generate/prompt.hpp"
#include "pptrain/text/tokenizer_files.hpp"

namespace pptrain {
namespace {

constexpr int64_t prompt_chunk_tokens = 512;

/// A job's config, changed to run a stored adapter.
class AdapterUse {
 public:
  AdapterUse(Config job, const World& world, const AdapterChoice& adapter) : config_(std::move(job)) {
    if (adapter.applied && world.is_root()) require_adapter(adapter.folder);
    if (world.is_root() && fs::exists(adapter.folder / adapter_config_name)) base_ = base_model_of(adapter.folder);
    if (!adapter.applied || adapter.on_other_weights) base_.digests.clear();
    if (!config_.given.contains("model.quantization"))
      config_.model.quantization = base_.quantization.value_or(config_.model.quantization);
    world.broadcast(config_.model.quantization);
    if (adapter.applied && base_.quantization && base_.quantization != config_.model.quantization) {
      log("The adapter was trained with model.quantization = \"{}\", and runs here with \"{}\"",
          name_of(*base_.quantization), name_of(config_.model.quantization));
    }
    // The stored adapter says what it is, whatever [lora] says, and matmuls are exact, as other tools will run them.
    if (adapter.applied) {
      config_.lora.init_from = adapter.folder;
      std::erase_if(config_.given, [](const auto& entry) { return entry.first.starts_with("lora."); });
    }
    config_.model.int8_matmul = false;
  }

  const Config& config() const { return config_; }
  void load(LoadedModel& model, const PlanRequest& request) const {
    for (const auto& [tensor, digest] : base_model_in(model.load(request)).digests)
      base_.require_digest(tensor, digest);
  }

 private:
  Config config_;
  BaseModel base_;  ///< on rank 0
};

/// A test file is not blended with the share that was held out of the training data.
double headline_loss(const Evaluation& found, const Dataset& dataset) {
  double sum = 0;
  double terms = 0;
  for (const NamedSet& set : dataset.sets) {
    const auto loss = std::ranges::find(found.by_set, set.name, &SetLosses::value_type::first);
    if (loss == found.by_set.end() || set.train.end > set.train.begin) continue;
    const auto own = static_cast<double>(dataset.has_pairs() ? set.eval.end - set.eval.begin
                                                             : dataset.eval.targets_in(set.eval.begin, set.eval.end));
    sum += own * loss->second;
    terms += own;
  }
  return terms > 0 ? sum / terms : found.loss;
}

PlanRequest request_for_sampling(const LoadedModel& model, int64_t all_tokens) {
  PlanRequest request = model.request({prompt_chunk_tokens, prompt_chunk_tokens, prompt_chunk_tokens});
  request.cache_tokens = all_tokens;
  request.settings.micro_batch_tokens = prompt_chunk_tokens;
  request.settings.chunks = 1;
  return request;
}

}  // namespace

void evaluate_adapter(World& world, const Config& given, const AdapterChoice& adapter) {
  const AdapterUse use(given, world, adapter);
  const Config& config = use.config();
  LoadedModel model(world, config);
  const Batches batches(world, config, model.files(), model.setup().spec.vocabulary, {}, DataUse::evaluation);
  if (batches.course().eval_batches == 0) {
    refuse(
        "the config has no evaluation data. Add --set eval_data.path=FILE, or set data.eval_fraction before training");
  }
  world.guard([&] {
    use.load(model, model.request(batches.course().workload));
    Objective objective(world, config, model, batches);
    if (batches.course().pairs && starts_from_reference(given)) {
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
    if (!world.is_root()) return;
    Json row{{"eval_loss", found.loss}};
    if (found.by_set.size() > 1) {
      row = {{"eval_loss", headline_loss(found, batches.dataset())},
             {"eval_losses", std::map(found.by_set.begin(), found.by_set.end())}};
    }
    std::cout << row << std::endl;
  });
}

void sample_text(World& world, const Config& given, const AdapterChoice& adapter, const Sampling& sampling) {
  const AdapterUse use(given, world, adapter);
  LoadedModel model(world, use.config());
  AdaptedFiles files(model.files(), adapter.folder);
  std::optional<Prompt> prompt;
  std::vector<int32_t> tokens;
  if (world.is_root()) tokens = prompt.emplace(files, sampling, model.setup().spec.vocabulary).tokens();
  world.broadcast(tokens);
  world.guard([&] {
    use.load(model, request_for_sampling(model, std::ssize(tokens) + sampling.most_tokens));
    model.starting_adapter().write_to(model.exchange());
    const int last_rank = model.layout().rank_of(0, model.layout().stages - 1);
    const RopeSpec& rope = model.setup().spec.rope;
    int64_t position = 0;
    for (int64_t made = 0; position < std::ssize(tokens); ++made) {
      // LongRoPE changes its factors here, which outdates the cache.
      if (!rope.long_frequencies.empty() && position == rope.short_length) position = 0;
      std::vector<float> logits;
      while (position < std::ssize(tokens)) {
        const auto part =
            std::span(tokens).subspan(position, std::min(prompt_chunk_tokens, std::ssize(tokens) - position));
        if (model.replica() == 0) logits = model.stage().predict({part, position, std::ssize(tokens), adapter.applied});
        position += std::ssize(part);
      }
      world.hand_over(logits, model.setup().spec.vocabulary, last_rank, 0);
      std::vector<int32_t> next;
      if (prompt) {
        const int32_t token =
            choose_token(logits, sampling.temperature, sampling.top_p, random_key(sampling.seed, "sample").with(made));
        if (prompt->extend(token, std::cout) && made + 1 < sampling.most_tokens) next.push_back(token);
      }
      world.broadcast(next);
      tokens.insert(tokens.end(), next.begin(), next.end());
    }
    if (prompt) prompt->finish(std::cout);
  });
}

int32_t choose_token(std::span<const float> logits, double temperature, double top_p, RandomKey chance) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    fail("the model's output is not finite. Check the weights for NaN; some models overflow in fp16");
  }
  const auto best = std::ranges::max_element(logits);
  if (temperature == 0) return static_cast<int32_t>(best - logits.begin());
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t token) { return logits[token]; });
  std::vector<double> sums(order.size());
  std::transform_inclusive_scan(order.begin(), order.end(), sums.begin(), std::plus(),
                                [&](int32_t token) { return std::exp((logits[token] - *best) / temperature); });
  const double kept = *std::ranges::lower_bound(sums, top_p * sums.back());
  const double drawn = kept * (chance.uniform() + 1) / 2;
  return order[std::ranges::upper_bound(sums, drawn) - sums.begin()];
}

}  // namespace pptrain
