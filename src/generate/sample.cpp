
#include "pptrain/generate/sample.hpp"

#include <iostream>
#include <numeric>

#include "pptrain/base/error.hpp"
#include "pptrain/runtime/stored_adapter.hpp"
#include "pptrain/text/tokenizer_files.hpp"
#include "prompt.hpp"

namespace pptrain {
namespace {

constexpr int64_t prompt_chunk_tokens = 512;

PlanRequest request_for_sampling(const LoadedModel& model, int64_t all_tokens) {
  PlanRequest request = model.request({prompt_chunk_tokens, prompt_chunk_tokens, prompt_chunk_tokens});
  request.cache_tokens = all_tokens;
  request.settings.micro_batch_tokens = prompt_chunk_tokens;
  request.settings.chunks = 1;
  return request;
}

}  // namespace

void sample_text(World& world, const Config& given, const AdapterChoice& adapter, const Sampling& sampling) {
  const StoredAdapter stored(given, world, adapter);
  LoadedModel model(world, stored.config());
  AdaptedFiles files(model.files(), adapter.folder);
  std::optional<Prompt> prompt;
  std::vector<int32_t> tokens;
  if (world.is_root()) tokens = prompt.emplace(files, sampling, model.setup().spec.vocabulary).tokens();
  world.broadcast(tokens);
  world.guard([&] {
    stored.load(model, request_for_sampling(model, std::ssize(tokens) + sampling.most_tokens));
    model.starting_adapter().write_to(model.exchange());
    const int last_rank = model.layout().rank_of(0, model.layout().stages - 1);
    const PassOptions options{.adapter = adapter.applied ? &model.stage().adapter() : nullptr};
    int64_t position = 0;
    for (int64_t made = 0; position < std::ssize(tokens); ++made) {
      if (outdates_cache(model.setup().spec, position, std::ssize(tokens))) position = 0;
      std::vector<float> logits;
      while (position < std::ssize(tokens)) {
        const auto part =
            std::span(tokens).subspan(position, std::min(prompt_chunk_tokens, std::ssize(tokens) - position));
        if (model.replica() == 0) logits = model.stage().decode({part, position, std::ssize(tokens)}, options);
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
