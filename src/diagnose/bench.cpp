#include <algorithm>
#include <iostream>

#include "bench_report.hpp"
#include "metered_backend.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/diagnose/commands.hpp"
#include "pptrain/pipeline/stage.hpp"
#include "pptrain/runtime/device.hpp"
#include "pptrain/runtime/random_weights.hpp"

namespace pptrain {
namespace {

constexpr int timed_steps = 3;

ModelSpec model_to_time(const Config& config, DeviceKind device) {
  if (!config.model.path.empty()) return read_model_spec(config_json_of(*open_model(config.model.path)));
  const RopeSpec rope = plain_rope(1e5, 64);
  if (device == DeviceKind::cpu) return {30, 576, 1536, 49152, {9, 3, 64}, 1e-5F, rope};  // SmolLM2-135M
  return {16, 2048, 8192, 128256, {32, 8, 64}, 1e-5F, rope};                              // Llama 3.2 1B
}

/// Examples of full length, in which every token is trained.
Examples random_batch(const TrainSettings& settings, int ranks, int vocabulary) {
  const int64_t length = settings.max_length;
  const int64_t count = settings.examples_per_step.value_or(
      settings.tokens_per_step ? std::max<int64_t>(1, *settings.tokens_per_step / length) : 8 * ranks - 6);
  Examples batch;
  std::vector<int32_t> tokens(length);
  for (int64_t example = 0; example < count; ++example) {
    for (int64_t i = 0; i < length; ++i)
      tokens[i] = static_cast<int32_t>(RandomKey{}.with(example).with(i).bits % vocabulary);
    batch.add({tokens, tokens, example});
  }
  return batch;
}

/// A frozen weight costs 2 FLOPs forward and 2 backward, a trained one 6, and attention 6 products.
double flops_per_token(const ModelSetup& model, double mean_keys) {
  double layer = 12 * mean_keys * static_cast<double>(model.spec.heads.query_width());
  layer += static_cast<double>(4 * model.frozen_per_layer());
  for (const Product product : all_products) {
    for (const Projection& adapted : model.adapted(product)) {
      layer += static_cast<double>(6 * (adapted.inputs + adapted.outputs) * model.adapter.rank);
    }
  }
  return model.spec.layers * layer + 4.0 * model.spec.vocabulary * model.spec.hidden;
}

/// Times whole steps of one batch. Recording costs time of its own, so it gets steps of its own.
class StepTimer {
 public:
  StepTimer(const World& world, MeteredBackend& backend, Stage& stage, const Layout& layout, const Examples& batch)
      : world_(world), backend_(backend), stage_(stage), layout_(layout), batch_(batch) {}

  double step() {
    world_.barrier();
    const Stopwatch clock;

    stage_.train(pack(batch_, layout_, layout_.replica_of(world_.rank()), {}), 1);
    const AdamWStep small{1, 1, 0.1F, 0.001F, 1e-5F, 1, 1e-8F};
    stage_.update(small, small);
    backend_.finish();
    world_.barrier();
    return clock.seconds();
  }

  std::map<std::string, OperationTime> time_operations(const Roofline& roofline) {
    std::vector<MeteredBackend::Call> calls;
    backend_.record_into(&calls);
    step();
    backend_.record_into(nullptr);
    std::map<std::string, OperationTime> operations;
    for (const MeteredBackend::Call& call : calls) {
      OperationTime& time = operations[std::string(call.name)];
      ++time.calls;
      time.seconds += call.end() - call.begin();
      time.floor_seconds += std::max(call.flops / roofline.flops_per_second, call.bytes / roofline.bytes_per_second);
    }
    return operations;
  }

  /// The median time, and the passes of the last step.
  std::pair<double, std::vector<TimedPass>> time_steps() {
    std::array<double, timed_steps> seconds{};
    std::vector<TimedPass> spans;
    for (double& taken : seconds) {
      world_.barrier();
      spans = stage_.time_passes([&] { taken = step(); });
    }
    std::ranges::sort(seconds);
    return {seconds[timed_steps / 2], spans};
  }

 private:
  const World& world_;
  MeteredBackend& backend_;
  Stage& stage_;
  const Layout& layout_;
  const Examples& batch_;
};

BenchReport measure(World& world, const Config& config, Device& device) {
  ModelSpec spec = model_to_time(config, device.machines.device);
  if (spec.prequantized) spec.stored_type = spec.scale_type();  // the random weights are quantized here
  const ModelSetup model{spec, configured_adapter(config.lora, spec), config.model.quantization};
  const Examples batch = random_batch(config.train, world.size(), spec.vocabulary);
  const Plan plan = settle_plan(world,
                                {model,
                                 {batch.longest(), batch.longest(), std::ssize(batch.tokens)},
                                 config.hardware,
                                 device.machines,
                                 config.model.precision,
                                 config.model.int8_matmul},
                                device);

  const int own_stage = plan.layout.stage_of(world.rank());
  const double mean_keys = static_cast<double>(batch.longest() + 1) / 2;
  RankTimes own{device.backend->description(),
                measure_roofline(*device.backend, device.precision),
                plan.stages[own_stage].peak_bytes,
                0,
                {},
                {}};
  MeteredBackend backend(*device.backend, mean_keys, model.stored_rank());
  Stage stage(model, plan.layout, world.rank(), backend, *device.transport);
  BenchReport report{std::ssize(batch.tokens), batch.longest(), 0, flops_per_token(model, mean_keys), {}};
  world.guard([&] {
    RandomWeights weights(spec.stored_type);
    stage.load(weights);
    for (const AdapterTensor& tensor : adapter_tensors(spec, model.adapter)) {
      if (plan.layout.stage_of_layer(tensor.layer) == own_stage)
        stage.adapters().write(backend, &TrainedState::master, tensor.shape, initial_values(tensor, 0));
    }
    stage.adopt_adapter(true);
    StepTimer timer(world, backend, stage, plan.layout, batch);
    timer.step();  // touches all memory, and warms the clocks
    own.operations = timer.time_operations(own.roofline);
    std::tie(report.step_seconds, own.step) = timer.time_steps();
  });
  own.used_bytes = backend.used_bytes();
  for (const std::string& times : world.all_gather(Json(own).dump())) report.ranks.push_back(Json::parse(times));
  return report;
}

}  // namespace

void run_bench(World& world, const Config& config, bool as_json, const std::optional<fs::path>& trace_file) {
  Device device = open_device(world, config);
  const BenchReport report = measure(world, config, device);
  if (!world.is_root()) return;
  std::cout << (as_json ? report.json() : report.table()) << std::flush;
  if (trace_file) write_file(*trace_file, report.chrome_trace());
}

}  // namespace pptrain
