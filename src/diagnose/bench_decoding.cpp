#include "bench_decoding.hpp"

#include "pptrain/base/log.hpp"
#include "pptrain/generate/generation.hpp"
#include "pptrain/runtime/adapter_exchange.hpp"
#include "pptrain/runtime/random_weights.hpp"

namespace pptrain {
namespace {

Prompts random_prompts(int64_t count, int64_t length, int vocabulary) {
  Prompts prompts;
  std::vector<int32_t> tokens(length);
  for (int64_t prompt = 0; prompt < count; ++prompt) {
    for (int64_t i = 0; i < length; ++i)
      tokens[i] = static_cast<int32_t>(RandomKey{}.with(prompt).with(i).bits % vocabulary);
    prompts.add(tokens);
  }
  return prompts;
}

/// From the median time between two tokens of the first replica's last prompt. By then no prompt is left to pass.
DecodingRate steady_rate(const World& world, const GeneratingModel& model, const Prompts& prompts,
                         const GenerationSettings& settings) {
  const int64_t watched = (prompts.size() - 1) / model.layout.replicas * model.layout.replicas;
  std::optional<Stopwatch> clock;
  std::vector<double> gaps;
  const auto on_token = [&](int64_t prompt, int32_t /*token*/) {
    if (prompt != watched) return;
    if (clock) gaps.push_back(clock->seconds());
    clock.emplace();
  };
  generate(world, model, prompts, settings, {[](int64_t /*prompt*/, const Answer& /*answer*/) {}, on_token});
  std::ranges::sort(gaps);
  return {prompts.size(), std::ssize(prompts[0]),
          gaps.empty() ? 0 : static_cast<double>(prompts.size()) / gaps[gaps.size() / 2]};
}

}  // namespace

std::vector<DecodingRate> time_decoding(World& world, PlanRequest request, Device& device, int64_t sequences) {
  const ModelSpec& spec = request.model.spec;
  const int64_t length = std::min<int64_t>(divide_up(request.workload.longest_example, 16),
                                           device.machines.device == DeviceKind::cpu ? 16 : 128);
  const GenerationSettings settings{.most_tokens = length / 4 + 4, .most_sequences = sequences, .random_tokens = true};
  request.workload = {};
  request.int8_matmul = false;
  request.settings.micro_batch_tokens.reset();
  request.settings.offload_inputs.reset();
  const PlanRequest cached = with_cache(request, random_prompts(sequences, length, spec.vocabulary), settings);
  if (!find_plan(cached).fits) return {};
  const Plan plan = make_plan(cached);
  Stage stage(request.model, plan.layout, world.rank(), *device.backend, *device.transport);
  std::vector<DecodingRate> rates;
  world.guard([&] {
    RandomWeights weights(spec.stored_type, &spec.tensors);
    stage.load(weights);
    AdapterExchange{world, stage, *device.backend, plan.layout, adapter_tensors(spec, request.model.adapter)}
        .initialize(0);
    for (const int64_t count : std::set<int64_t>{1, cached.cache.sequences}) {
      rates.push_back(steady_rate(world, {stage, plan.layout, spec, {.adapter = &stage.adapter()}},
                                  random_prompts(count, length, spec.vocabulary), settings));
    }
  });
  return rates;
}

}  // namespace pptrain
