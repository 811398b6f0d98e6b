#include <algorithm>
#include <iostream>

#include "pptrain/base/json.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/diagnose/commands.hpp"
#include "pptrain/kernels/cuda.hpp"
#include "pptrain/runtime/examine.hpp"
#include "pptrain/runtime/host_checks.hpp"
#include "pptrain/runtime/roofline.hpp"
#include "pptrain/runtime/versions.hpp"
#include "pptrain/text/chat.hpp"

namespace pptrain {
namespace {

constexpr std::array level_names{"ok", "warning", "FAILED"};

/// Compares each GPU with the fastest of its model.
void check_speed(const World& world, const Device& device, Checks& checks) {
  Roofline own;
  const bool measured = checks.run("speed", [&] {
    own = measure_roofline(*device.backend, device.precision);
    checks.note(fmt::format("matmuls {:.3g} TFLOP/s, in int8 {:.4g} TOP/s, memory {:.4g} GB/s",
                            own.flops_per_second / 1e12, own.int8_operations_per_second / 1e12,
                            own.bytes_per_second / 1e9));
  });
  if (!measured || device.backend->kind() == DeviceKind::cpu) return;
  checks.run("speed", [&] {
    const std::string description = device.backend->description();
    const std::string model = description.substr(description.find('('));
    double best = 0;
    for (const std::string& other : world.all_gather(fmt::format("{}{}", model, own.flops_per_second))) {
      if (other.starts_with(model)) best = std::max(best, std::stod(other.substr(model.size())));
    }
    if (own.flops_per_second > 0.8 * best) return;
    checks.warn(
        fmt::format("{} is {:.0f}% slower than the best of its kind, and holds the pipeline back. Check its "
                    "cooling and power limit with `nvidia-smi -q -d PERFORMANCE`",
                    description, 100 * (1 - own.flops_per_second / best)));
  });
}

/// All ranks copy at once, as they do in a job, so cards that share a link each show their share.
void check_host_link(const Device& device, const HardwareSettings& settings, Checks& checks) {
  checks.run("host link", [&] {
    const double rate = measure_host_link(*device.backend);
    checks.note(fmt::format(
        "{:.3g} GB/s from the host{}", rate / 1e9,
        rate > 0.75 * static_cast<double>(settings.host_link_rate)
            ? ""
            : fmt::format(R"(. If a job streams weights, set hardware.host_link_rate = "{:.0f}MB")", rate / 1e6)));
  });
}

void check_job(const World& world, const Config& config, Checks& checks) {
  checks.run("model", [&] {
    const auto files = open_model(config.model.path);
    const ModelSpec spec = read_model_spec(config_json_of(*files));
    checks.note(fmt::format("{}: {} layers of width {}", files->name(), spec.layer_count(), spec.hidden));
  });
  checks.run("output", [&] {
    if (world.is_root()) checks.note(check_output_folder(config.output_dir, 0));
  });
}

void print_table(const Checks& checks) {
  std::cout << versions() << "\n\n";
  for (const Finding& finding : checks.findings()) {
    const std::string finders = checks.finders_of(finding);
    std::cout << fmt::format("{:<8} {:<14} {}{}{}\n", level_names.at(static_cast<size_t>(finding.level)), finding.topic,
                             finders, finders.empty() ? "" : ": ", finding.text);
  }
}

void print_json(const World& world, const Checks& checks, bool passed) {
  Json findings = Json::array();
  for (const Finding& finding : checks.findings()) {
    findings.push_back({{"level", std::array{"ok", "warning", "failure"}.at(static_cast<size_t>(finding.level))},
                        {"topic", finding.topic},
                        {"ranks", finding.ranks},
                        {"text", finding.text}});
  }
  const Json report{{"passed", passed}, {"version", versions()}, {"hosts", world.hosts()}, {"findings", findings}};
  std::cout << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace

void run_doctor(World& world, const Config& config, bool as_json) {
  Checks checks(world);
  const std::optional<Device> device = examine_machine(world, config, Depth::full, checks);
  if (device) check_speed(world, *device, checks);
  if (device && device->backend->kind() == DeviceKind::cuda) check_host_link(*device, config.hardware, checks);
  checks.run("network", [&] {
    if (const std::string warning = virtual_interface_warning(); !warning.empty()) checks.warn(warning);
  });
  checks.run("chat templates", [&] {
    try {
      if (world.is_root()) checks.note(find_python_with_jinja() + " has jinja2");
    } catch (const Refusal& missing) {
      checks.warn(missing.what());  // only chat data needs it
    }
  });
  if (!config.model.path.empty()) check_job(world, config, checks);

  const auto failures = std::ranges::count(checks.findings(), Finding::Level::failure, &Finding::level);
  if (world.is_root()) {
    as_json ? print_json(world, checks, failures == 0) : print_table(checks);
    std::cout.flush();
    if (failures > 0) refuse("{} check(s) failed. The report gives the remedy beside each", failures);
  }
}

}  // namespace pptrain
