#include "pptrain/train/inference.hpp"

#include <iostream>
#include <numeric>

#include "objective.hpp"
#include "pptrain/formats/json.hpp"
#include "prompt.hpp"

namespace pptrain {
namespace {

constexpr int64_t prompt_chunk_tokens = 512;

/// The stored adapter says what it is, whatever [lora] says, and products are exact, as other tools will run them.
Config with_adapter(Config config, const World& world, const AdapterChoice& adapter) {
  if (adapter.applied && world.is_root()) require_adapter(adapter.folder);
  config.lora.init_from = adapter.applied ? std::optional(adapter.folder) : std::nullopt;
  std::erase_if(config.given, [](const auto& entry) { return entry.first.starts_with("lora."); });
  config.model.eight_bit = false;
  return config;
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
  const Config config = with_adapter(given, world, adapter);
  LoadedModel model(world, config);
  const Batches batches(world, config, model.files(), model.setup().spec.vocabulary);
  if (batches.course().eval_batches == 0) {
    refuse(
        "the config has no evaluation data. Add --set eval_data.path=FILE, or set data.eval_fraction before training");
  }
  world.guard([&] {
    model.load(model.request(batches.course().workload));
    model.starting_adapter().write_to(model.exchange());
    const Evaluation found = Objective(world, config, model, batches).evaluate(adapter.applied).value();
    if (!std::isfinite(found.loss)) fail("the evaluation loss is not finite. Check the weights for NaN");
    Json row{{"eval_loss", found.loss}};
    if (found.by_set.size() > 1) row["eval_losses"] = std::map(found.by_set.begin(), found.by_set.end());
    if (world.is_root()) std::cout << row << std::endl;
  });
}

void sample_text(World& world, const Config& given, const AdapterChoice& adapter, const Sampling& sampling) {
  const Config config = with_adapter(given, world, adapter);
  LoadedModel model(world, config);
  std::optional<Prompt> prompt;
  std::vector<int32_t> tokens;
  if (world.is_root())
    tokens = prompt.emplace(model.files(), adapter.folder, sampling, model.setup().spec.vocabulary).tokens();
  world.broadcast(tokens);
  world.guard([&] {
    model.load(request_for_sampling(model, std::ssize(tokens) + sampling.most_tokens));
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
