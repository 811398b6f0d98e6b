#include "pptrain/base/json.hpp"
#include "pptrain/plan/cost_model.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

namespace {

Json llama_config(int layers, int heads, int intermediate, int vocabulary) {
  return {{"model_type", "llama"},        {"num_hidden_layers", layers},      {"hidden_size", 64 * heads},
          {"num_attention_heads", heads}, {"num_key_value_heads", heads / 4}, {"intermediate_size", intermediate},
          {"vocab_size", vocabulary}};
}

/// Half of them have layers that differ in size, and some adapt only a part of their layers.
ModelSetup random_model(std::mt19937& chance, int layers) {
  const int heads = between(chance, 1, 4) * 4;
  Json config = llama_config(layers, heads, 64 * heads * between(chance, 2, 4), between(chance, 100, 30'000));
  for (int changes = chance() % 2 == 0 ? between(chance, 1, layers) : 0; changes > 0; --changes) {
    config["per_layer_config"][std::to_string(between(chance, 0, layers - 1))] = {
        {"intermediate_size", 64 * between(chance, 1, 100)}, {"head_dim", 64 * between(chance, 1, 2)}};
  }
  const ModelSpec spec = quantized(parse_model_spec(config.dump()), static_cast<Quantization>(between(chance, 0, 2)));
  AdapterSpec adapter{between(chance, 1, 200), 16, between(chance, 0, 1) * 0.1, spec.tensors.targets()};
  std::erase_if(adapter.targets, [&](const std::string& name) { return name != "v_proj" && chance() % 2 == 0; });
  if (chance() % 4 == 0)
    adapter.last_layer = between(chance, adapter.first_layer = between(chance, 0, layers - 1), layers - 1);
  if (chance() % 4 == 0) adapter.train_tokens({between(chance, 0, spec.vocabulary - 1), between(chance, 0, 99)});
  return {spec, adapter};
}

PlanRequest random_request(std::mt19937& chance, int more_layers = 0) {
  const ModelSetup model = random_model(chance, between(chance, 2, 6) + more_layers);
  const int64_t longest = between(chance, 100, 3000);
  PlanRequest request{model,
                      {longest, longest / between(chance, 1, 2), longest * between(chance, 1, 30)},
                      config_from_overrides({}).hardware,
                      {chance() % 4 == 0 ? DeviceKind::cpu : DeviceKind::cuda, {}, {}}};
  request.settings.chunks = 1;
  request.settings.offload_weights = false;
  if (!model.spec.tensors.has_format(Quantization::none) && chance() % 2 == 0) request.int8_matmul = true;
  for (int rank = between(chance, 1, 4); rank > 0; --rank) {
    const int64_t room = between(chance, 20, chance() % 2 == 0 ? 150 : 600) * mebibyte;
    request.machines.ranks.push_back({traits_of(request.machines.device).reserved_bytes + room,
                                      speed_of_card(chance() % 2 == 0 ? "RTX 3090" : "RTX 4090"), "host"});
  }
  return request;
}

/// Builds the real stage with ever more recomputation, and takes the first that fits.
double first_fitting_seconds(const PlanRequest& request, const CostModel& model, const LayerRange& range) {
  for (StageChoice choice{{range}}; choice.options < std::ssize(model.memory_options()); ++choice.options) {
    const std::vector<RecomputeCounts> allowed = model.uniform_policies(range.count, choice.options);
    for (choice.counts = allowed.front();; choice.counts = choice.counts.more_frugal()) {
      Layout layout = model.candidate();
      for (int other = 0; other < layout.stages; ++other)
        layout.ranges.push_back(other == range.stage ? range : LayerRange{other, 0, 0});
      layout.recompute.resize(range.first);
      std::ranges::copy(choice.counts.policies(), std::back_inserter(layout.recompute));
      layout.memory_options.assign(layout.stages, model.memory_options()[choice.options]);
      const Arenas real = count_stage_memory(request.model, layout, range.stage);
      REQUIRE(real.device.used() == model.arena_bytes(choice));
      REQUIRE(real.host.used() == model.host_bytes(choice) - model.host_bytes({{range}, {.kept = range.count}}));
      if (model.peak_bytes(choice) <= capacity_of(request, layout, range.stage)) return model.seconds(choice);
      if (choice.counts == allowed.back()) break;
    }
  }
  return INFINITY;
}

/// Tries every way to deal the layers from `first` on out to the stages from `stage` on.
double least_slowest_stage(const PlanRequest& request, const CostModel& model, int stage, int first) {
  const int later = model.candidate().stages - 1 - stage;
  const int layers = request.model.spec.layer_count() - first;
  if (later == 0) return first_fitting_seconds(request, model, {stage, first, layers});
  double best = INFINITY;
  for (int count = 1; count <= layers - later; ++count) {
    best = std::min(best, std::max(first_fitting_seconds(request, model, {stage, first, count}),
                                   least_slowest_stage(request, model, stage + 1, first + count)));
  }
  return best;
}

/// What the search minimizes.
double searched_seconds(const PlanRequest& request, const Plan& plan) {
  return CostModel(request, plan.layout).step_seconds(std::ranges::max(plan.stages, {}, &StagePlan::seconds).seconds);
}

}  // namespace

TEST_CASE("weights are streamed only if nothing else fits, and then no more of them than must be") {
  std::mt19937 chance(9);
  int streaming = 0;
  for (int trial = 0; trial < 200; ++trial) {
    PlanRequest request = random_request(chance, 20);
    const bool fits_resident = find_plan(request).fits;
    request.settings.offload_weights.reset();
    const Plan plan = find_plan(request);
    if (!plan.fits) continue;
    REQUIRE(plan.layout.streamed_layers.empty() == fits_resident);
    streaming += fits_resident ? 0 : 1;
    for (int stage = 0; stage < plan.layout.stages; ++stage) {
      const StagePlan& own = plan.stages[stage];
      CHECK(count_stage_memory(request.model, plan.layout, stage).host.by_purpose()[0] == own.streamed_bytes);
      Layout resident = plan.layout;
      resident.streamed_layers.clear();
      const int64_t added = count_stage_memory(request.model, resident, stage).device.used() - own.arena_bytes;
      CHECK((own.peak_bytes + added > own.capacity_bytes) == (own.streamed_bytes > 0));
    }
  }
  CHECK(streaming > 10);
}

TEST_CASE("an interleaved plan counts the bytes of its real stages, and is chosen only where it is faster") {
  std::mt19937 chance(8);
  int interleaved = 0;
  for (int trial = 0; trial < 300; ++trial) {
    PlanRequest request = random_request(chance, 10);
    for (RankDevice& rank : request.machines.ranks) rank.capacity_bytes += 300 * mebibyte;
    if (request.machines.ranks.size() == 1) continue;
    request.settings.stages = request.machines.ranks.size();
    const Plan plain = find_plan(request);
    request.settings.chunks = between(chance, 2, 3);
    REQUIRE(std::ssize(find_plan(request).layout.recompute) ==
            request.model.spec.layer_count());  // it checks the bytes itself
    request.settings.chunks.reset();
    const Plan chosen = find_plan(request);
    REQUIRE(chosen.fits == plain.fits);
    if (chosen.layout.chunks == 1) continue;
    CHECK(chosen.step_seconds < plain.step_seconds);
    ++interleaved;
  }
  CHECK(interleaved >= 10);
}

TEST_CASE("on small cases the planner equals a brute-force search") {
  std::mt19937 chance(6);
  std::array<int, 2> by_outcome{};
  for (int trial = 0; trial < 200; ++trial) {
    PlanRequest request = random_request(chance);
    request.int8_head = false;  // spare memory decides that, and not the search
    const int64_t usual_tokens = traits_of(request.machines.device).micro_batch_tokens;
    double exact = INFINITY;
    double int8 = INFINITY;
    for (const Layout& candidate : candidate_layouts(request)) {
      if (candidate.micro_batch_tokens > usual_tokens) continue;
      const CostModel model(request, candidate);
      double& fastest = candidate.int8_matmul ? int8 : exact;
      fastest = std::min(fastest, model.step_seconds(least_slowest_stage(request, model, 0, 0)));
    }
    const Plan plan = find_plan(request);
    ++by_outcome.at(plan.fits ? 1 : 0);
    REQUIRE(plan.fits == std::isfinite(std::min(exact, int8)));
    if (!plan.fits) continue;
    if (plan.layout.micro_batch_tokens > usual_tokens) {
      CHECK(searched_seconds(request, plan) < (plan.layout.int8_matmul ? int8 : exact));
    } else {
      CHECK(searched_seconds(request, plan) == (1.1 * int8 < exact ? int8 : exact));
    }
  }
  CHECK(std::ranges::min(by_outcome) >= 20);
}

TEST_CASE("more memory never makes a plan slower or stops it from fitting") {
  std::mt19937 chance(7);
  for (int trial = 0; trial < 100; ++trial) {
    PlanRequest request = random_request(chance);
    const Plan tight = find_plan(request);
    const double tight_seconds = searched_seconds(request, tight);
    for (RankDevice& rank : request.machines.ranks) rank.capacity_bytes += 100 * gibibyte;
    const Plan roomy = find_plan(request);
    REQUIRE(roomy.fits);
    CHECK(std::ranges::count(roomy.layout.recompute, RecomputePolicy::keep) == request.model.spec.layer_count());
    if (tight.fits) CHECK(searched_seconds(request, roomy) <= tight_seconds);
  }
}

TEST_CASE("the head's stage gets more layers when few tokens are trained") {
  const ModelSpec spec = quantized(parse_model_spec(llama_config(12, 8, 1024, 64000).dump()), Quantization::nf4);
  const ModelSetup model{spec, {4, 8, 0, spec.tensors.targets()}};
  const RankDevice card{24 * gibibyte, speed_of_card("RTX 4090"), "host"};
  const auto last_stage_layers = [&](double target_share) {
    const auto settings = config_from_overrides({"hardware.stages=2", "hardware.chunks=1"}).hardware;
    const Plan plan =
        find_plan({model, {1000, 1000, 64'000, target_share}, settings, {DeviceKind::cuda, {card, card}, {}}});
    return plan.layout.ranges.back().count;
  };
  CHECK(last_stage_layers(0.02) == 6);
  CHECK(last_stage_layers(1) < 6);
}

TEST_CASE("neighbouring stages share a host, however the launcher dealt the ranks out") {
  CHECK(ranks_by_host({"b", "a", "b", "a", "c", "b"}) == std::vector{0, 2, 5, 1, 3, 4});
}

TEST_CASE("cards are known by the names that their drivers give") {
  CHECK(speed_of_card("NVIDIA GeForce RTX 4090")->flops_per_second == 165e12);
  CHECK(speed_of_card("NVIDIA H100 80GB HBM3")->flops_per_second == 989e12);
  CHECK(speed_of_card("NVIDIA A100-SXM4-80GB")->bytes_per_second == 1935e9);
  CHECK(speed_of_card("NVIDIA A100-PCIE-40GB")->bytes_per_second == 1555e9);
  CHECK_FALSE(speed_of_card("NVIDIA RTX A1000"));
  CHECK(speed_of_card("NVIDIA L4")->bytes_per_second == 300e9);
  CHECK(speed_of_card("NVIDIA L40S")->bytes_per_second == 864e9);
  CHECK(speed_of_card("NVIDIA A10")->bytes_per_second == 600e9);
}

TEST_CASE("a named card has the memory that CUDA offers, however its name is written") {
  const Machines machines = describe_machines("3090,2x3090,RTX 3090,GeForce RTX3090", 1, std::nullopt);
  REQUIRE(machines.ranks.size() == 5);
  for (const RankDevice& rank : machines.ranks) {
    CHECK(rank.architecture == 86);
    CHECK(rank.capacity_bytes > 23 * gibibyte);
    CHECK(rank.capacity_bytes < 24 * gibibyte);
  }
}
