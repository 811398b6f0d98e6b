#include "pptrain/plan/plan.hpp"
#include "pptrain/architecture/adapter_files.hpp"

#include <iostream>

#include "command.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/data/dataset.hpp"
#include "pptrain/runtime/device.hpp"
#include "pptrain/text/extended_files.hpp"

namespace pptrain {
namespace {

Machines machines_for(const Arguments& arguments, const Config& config) {
  const auto gpus = arguments.value_of("gpus");
  const auto host_text = arguments.value_of("host-memory");

  if (!gpus && (host_text || arguments.value_of("nodes"))) refuse("--nodes and --host-memory go with --gpus");
  if (!gpus) return local_machines(config.hardware);
  if (host_text && !parse_bytes(*host_text)) refuse("--host-memory: \"{}\" is no size such as 128GiB", *host_text);
  const int nodes = arguments.number("nodes", 1, 1, 1024);
  return describe_machines(*gpus, nodes, host_text ? parse_bytes(*host_text) : std::nullopt);
}

/// Without the data, the worst case: every example has the full length.
Workload workload_for(const TrainSettings& settings) {
  const int64_t tokens = settings.examples_per_step ? *settings.examples_per_step * settings.max_length
                                                    : settings.tokens_per_step.value_or(largest_automatic_step);
  return {settings.max_length, settings.max_length,
          std::max<int64_t>(1, tokens / settings.max_length) * settings.max_length};
}

/// A plan should take seconds, so large data is not read.
void add_duration(Estimate& estimate, PlanRequest request, const Config& config, ModelFiles& files) {
  try {
    if (data_bytes(config).value_or(INT64_MAX) > 256 * mebibyte) return;
    const Dataset data = load_dataset(config, files, request.model.spec.vocabulary);
    const StepPlan steps(data.train, config.train, data.mixture());
    request.workload = workload_of(data, steps.most_tokens(), config.train.max_length);
    estimate.steps = steps.steps() * std::ssize(request.model.adapters());
    estimate.seconds = static_cast<double>(estimate.steps) * find_plan(request).step_seconds;
  } catch (const Refusal& refusal) {
    log("The run's duration is not estimated: {}", refusal.what());
  }
}

ModelSetup assumed_setup(const Config& config, ExtendedFiles& files) {
  ModelSpec spec = quantized(read_model_spec(config_json_of(files)), config.model.quantization);
  AdapterSpec adapter = configured_adapter(config.lora, spec);
  if (config.lora.init_from) {
    adapter = inherited_adapter(AdapterReader(*config.lora.init_from, spec).spec(), adapter, config);
  }
  files.assume_tokens(config, spec, adapter);
  return {spec, adapter};
}

void run_plan_command(const Arguments& arguments) {
  const Config config = arguments.config();
  const Machines machines = machines_for(arguments, config);
  ExtendedFiles files(config.model.path);
  ModelSetup model = assumed_setup(config.sweep.empty() ? config : config.sweep[0], files);
  for (const Config& run : config.sweep) {
    ExtendedFiles own_files(config.model.path);
    const ModelSetup own = assumed_setup(run, own_files);
    model.spec.vocabulary = std::max(model.spec.vocabulary, own.spec.vocabulary);
    model.add_to_sweep(own.adapter);
  }
  const PlanRequest request{model,    workload_for(config.train), config.hardware,
                            machines, config.model.precision,     config.model.int8_matmul};

  const Plan plan = find_plan(request);
  const auto remedies = plan.fits ? std::vector<std::string>{} : remedies_for(request);
  std::optional<Estimate> estimate;
  if (plan.fits && machines.speeds_known()) {
    estimate = {static_cast<double>(request.workload.step_tokens) / plan.step_seconds};
    add_duration(*estimate, request, config, files);
  }
  std::cout << (arguments.flags.contains("json") ? plan.json(estimate, remedies) : plan.table(estimate)) << std::flush;
  if (!plan.fits) refuse_plan(plan, remedies);
}

}  // namespace

Command plan_command() {
  return {"plan",
          "plan CONFIG [--gpus LIST]",
          "show the split and the memory of each GPU; needs no GPU, weights or data",
          {{"gpus", "cards by size or name, as in 2x24GiB,1x12GiB or 4xrtx4090; by default this machine's", "LIST"},
           {"nodes", "how many hosts the cards are spread over", "N"},
           {"host-memory", "the memory of each host that the job may use; by default no limit", "SIZE"},
           json_flag},
          run_plan_command};
}

}  // namespace pptrain
