#include "settled_config.hpp"

#include <fmt/format.h>

namespace pptrain {
namespace {

/// docs/tuning.md has the study behind these. A narrow model needs a higher rate, but DPO soon does harm.
double automatic_rate(bool pairs, int64_t width) {
  if (pairs) return 1e-5;
  return width >= 1536 ? 2e-4 : width >= 768 ? 4e-4 : 8e-4;
}

void settle_batch(const Dataset& data, const Identity& stored, Config& config) {
  constexpr const char* key = "train.tokens_per_step";
  if (config.train.examples_per_step) return;
  const int64_t epoch_tokens = mean_epoch_tokens(data.train, data.mixture());
  // The first versions stored the word, and not the number that it stood for.
  const bool stored_as_word = stored.contains(key) && stored.at(key) == "auto";
  const int64_t automatic =
      stored_as_word ? first_tokens_per_step(epoch_tokens) : automatic_tokens_per_step(epoch_tokens);
  if (!config.train.tokens_per_step)
    config.set(key, stored.contains(key) && !stored_as_word ? stored.at(key) : std::to_string(automatic));
  if (stored_as_word && config.train.tokens_per_step == automatic) config.settled[key] = "auto";
}

void settle_length(const Dataset& data, int64_t stored_steps, Config& config) {
  if (config.train.epochs || config.train.steps) return;
  const StepPlan plan(data.train, config.train, data.mixture());
  if (stored_steps > 0 && stored_steps != plan.steps()) return config.set("train.steps", std::to_string(stored_steps));
  config.set("train.epochs", fmt::format("{}", plan.epochs()));
}

}  // namespace

Config settle_automatic_values(Config config, const Dataset& data, const ModelSpec& model, const StoredRun& stored) {
  settle_batch(data, stored.identity, config);
  settle_length(data, stored.steps, config);
  if (constexpr const char* key = "optimizer.learning_rate"; !config.optimizer.learning_rate) {
    const std::string automatic = fmt::format("{}", automatic_rate(data.has_pairs(), model.hidden));
    config.set(key, stored.identity.contains(key) ? stored.identity.at(key) : automatic);
  }
  return config;
}

std::string settings_text(Config settled, const AdapterSpec& adapter, const RunShape& shape, const RateCurve& curve) {
  if (settled.lora.init_from) {
    settled.set("lora.rank", fmt::format("{}", adapter.rank));
    settled.set("lora.alpha", fmt::format("{}", adapter.alpha));
    // That adapter decides these, and a default that was written out would contradict it.
    for (const char* key : {"lora.targets", "lora.rslora", "lora.dora", "lora.first_layer", "lora.last_layer"}) {
      if (!settled.given.contains(key)) settled.in_toml.erase(key);
    }
  }
  return config_text(
      settled, {{"train.epochs", fmt::format("{} steps", shape.steps)},
                {"train.eval_every", settled.train.eval_every ? "" : std::to_string(shape.eval_every)},
                {"optimizer.warmup_steps", settled.optimizer.warmup_steps ? "" : std::to_string(curve.warmup_steps)}});
}

}  // namespace pptrain
