#include <algorithm>
#include <iostream>

#include "bench_decoding.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/diagnose/commands.hpp"
#include "pptrain/runtime/adapter_exchange.hpp"
#include "pptrain/runtime/device.hpp"
#include "pptrain/runtime/random_weights.hpp"

namespace pptrain {
namespace {

constexpr int timed_steps = 3;

ModelSpec model_to_time(const Config& config, DeviceKind device) {
  if (!config.model.path.empty()) return read_model_spec(config_json_of(*open_model(config.model.path)));
  constexpr std::string_view smollm2_135m = R"({"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576,
      "intermediate_size": 1536, "vocab_size": 49152, "num_attention_heads": 9, "num_key_value_heads": 3})";
  constexpr std::string_view llama_3_2_1b = R"({"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048,
      "intermediate_size": 8192, "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8})";
  return parse_model_spec(device == DeviceKind::cpu ? smollm2_135m : llama_3_2_1b);
}

/// Examples of full length, in which every token is trained. By default 2, plus 8 for each rank after the first.
Examples random_batch(const TrainSettings& settings, int ranks, int vocabulary) {
  const int64_t length = settings.max_length;
  const int64_t count = settings.examples_per_step.value_or(
      settings.tokens_per_step ? std::max<int64_t>(1, *settings.tokens_per_step / length) : 2 + 8 * (ranks - 1));
  Examples batch;
  std::vector<int32_t> tokens(length);
  for (int64_t example = 0; example < count; ++example) {
    for (int64_t i = 0; i < length; ++i)
      tokens[i] = static_cast<int32_t>(RandomKey{}.with(example).with(i).bits % vocabulary);
    batch.add({tokens, tokens, example});
  }
  return batch;
}

/// Times whole steps of one batch on one rank.
class StepTimer {
 public:
  StepTimer(const World& world, Backend& backend, Stage& stage, const PlanRequest& request, const Layout& layout,
            const Examples& batch)
      : world_(world),
        backend_(backend),
        stage_(stage),
        workload_(request.workload),
        layout_(layout),
        batch_(batch),
        int8_choice_(layout.int8_matmul ? all_in_int8(request.model.spec.tensors) : Int8Choice()) {}

  double step() {
    world_.barrier();
    const Stopwatch clock;
    const std::vector<MicroBatch> packed = micro_batches();
    stage_.train(packed, {.adapter = &stage_.adapter(), .dropout = true, .int8_choice = int8_choice_}, 1,
                 [&] { return std::span(packed); });
    const AdamWStep small{
        .gradient_scale = 1, .mean_rate = 0.1F, .variance_rate = 0.001F, .step_size = 1e-5F, .epsilon = 1e-8F};
    stage_.update({small, small});
    backend_.finish();
    world_.barrier();
    return clock.seconds();
  }

  Costs step_cost(bool with_recomputation) const {
    const MemoryOptions& options = layout_.memory_options[layout_.stage_of(world_.rank())];
    Costs costs = stage_.adapter().parameters().update_cost();
    for (const MicroBatch& micro_batch : micro_batches())
      costs += stage_.cost(cost_basis(layout_, options, micro_batch.rows(), workload_), with_recomputation);
    return costs;
  }

  /// In a step of its own, since timing each operation costs time.
  std::map<std::string, OperationTime> time_operations(const Roofline& roofline) {
    const Profile profile(backend_, Profile::Detail::operations);
    step();
    std::map<std::string, OperationTime> operations;
    for (const auto& [label, time] : profile.operations()) operations[label] = {time.calls, time.seconds};
    for (const OperationCost& cost : step_cost(true)) {
      const double rate =
          cost.arithmetic == Arithmetic::int8_matmul ? roofline.int8_operations_per_second : roofline.flops_per_second;
      operations[std::string(cost.label)].floor_seconds +=
          std::max(cost.flops / rate, cost.bytes / roofline.bytes_per_second);
    }
    std::erase_if(operations, [](const auto& entry) { return entry.second.floor_seconds == 0; });
    return operations;
  }

  /// The median time, and the passes of the last step.
  std::pair<double, std::vector<TimedPass>> time_steps() {
    std::array<double, timed_steps> seconds{};
    std::vector<TimedPass> passes;
    for (double& taken : seconds) {
      world_.barrier();
      const Profile profile(backend_, Profile::Detail::passes);
      taken = step();
      passes = profile.passes();
    }
    std::ranges::sort(seconds);
    return {seconds[timed_steps / 2], passes};
  }

 private:
  std::vector<MicroBatch> micro_batches() const { return pack(batch_, layout_, layout_.replica_of(world_.rank()), {}); }

  const World& world_;
  Backend& backend_;
  Stage& stage_;
  Workload workload_;
  const Layout& layout_;
  const Examples& batch_;
  Int8Choice int8_choice_;
};

PlanRequest request_to_time(const Config& config, const Machines& machines, const ModelSpec& spec,
                            const Examples& batch) {
  return {{spec, configured_adapter(config.lora, spec)},
          {batch.longest(), batch.longest(), std::ssize(batch.tokens)},
          config.hardware,
          machines,
          config.model.precision,
          config.model.int8_matmul};
}

BenchReport time_training(World& world, const PlanRequest& request, const Examples& batch, Device& device) {
  const ModelSpec& spec = request.model.spec;
  const Plan plan = settle_plan(world, request, device);
  Backend& backend = *device.backend;
  RankTimes own{.device = backend.description(),
                .roofline = measure_roofline(backend, device.precision),
                .planned_bytes = plan.stages[plan.layout.stage_of(world.rank())].peak_bytes};
  Stage stage(request.model, plan.layout, world.rank(), backend, *device.transport);
  BenchReport report{std::ssize(batch.tokens), batch.longest()};
  world.guard([&] {
    RandomWeights weights(spec.stored_type, &request.model.spec.tensors);
    stage.load(weights);
    AdapterExchange{world, stage, backend, plan.layout, adapter_tensors(spec, request.model.adapter)}.initialize(0);
    StepTimer timer(world, backend, stage, request, plan.layout, batch);
    timer.step();  // touches all memory, and warms the clocks
    own.operations = timer.time_operations(own.roofline);
    std::tie(report.step_seconds, own.step) = timer.time_steps();
    for (const OperationCost& cost : timer.step_cost(false)) report.step_flops += cost.flops;
    world.sum({&report.step_flops, 1});
  });
  own.used_bytes = backend.used_bytes();
  for (const std::string& times : world.all_gather(Json(own).dump())) report.ranks.push_back(Json::parse(times));
  return report;
}

}  // namespace

void run_bench(World& world, const Config& config, bool as_json, const std::optional<fs::path>& trace_file,
               int64_t sequences) {
  Device device = open_device(world, config);
  ModelSpec spec = quantized(model_to_time(config, device.machines.device), config.model.quantization);
  if (spec.prequantized) spec.stored_type = spec.scale_type();  // the random weights are quantized here
  const Examples batch = random_batch(config.train, world.size(), spec.vocabulary);
  const PlanRequest request = request_to_time(config, device.machines, spec, batch);
  BenchReport report = time_training(world, request, batch, device);
  if (sequences > 0) report.decoding = time_decoding(world, request, device, sequences);
  if (!world.is_root()) return;
  std::cout << (as_json ? report.json() : report.table()) << std::flush;
  if (trace_file) write_file(*trace_file, report.chrome_trace());
}

}  // namespace pptrain
