#include "links.hpp"

#include <algorithm>

#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"

namespace pptrain {
namespace {

/// NCCL reads its variables once a process, so this comes before its first call. The user's own values win.
void configure_nccl(const World& world, const HardwareSettings& settings) {
  if (!settings.pcie_peer_to_peer) setenv("NCCL_P2P_LEVEL", "NVL", 0);
  if (!settings.share_gpu) return;
  // NCCL refuses two ranks on one card, unless it takes them for two hosts.
  setenv("NCCL_HOSTID", fmt::format("pptrain-{}", world.rank()).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

/// A buffer for probes. It must outlive a transport that hangs on it: freeing it would wait for that.
struct ProbeBuffer {
  ProbeBuffer(Backend& backend, int64_t count)
      : memory(backend.allocate(count * size_of(DType::f32))), tensor{memory.get(), DType::f32, 1, count, count} {}

  DeviceMemory memory;
  Tensor tensor;
};

/// Small whole numbers that differ from rank to rank, so that sums of them are exact.
std::vector<float> pattern_of(int rank, int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(RandomKey{}.with(rank).with(i).bits % 4093 + 1);
  return values;
}

std::vector<float> content_of(Backend& backend, const Tensor& tensor) {
  std::vector<float> values(tensor.columns);
  backend.download(tensor, values.data());
  return values;
}

struct Delivery {
  double seconds;
  bool intact;
};

Delivery carry(const World& world, Device& device, const Tensor& buffer, int from, int to) {
  const std::vector<float> pattern = pattern_of(from, buffer.columns);
  const bool sends = world.rank() == from;
  const auto mailbox = device.transport->open(buffer);
  sends ? device.backend->upload(pattern.data(), buffer) : device.backend->zero(buffer);
  mailbox->release();
  const auto transfer = [&] {
    const Stopwatch clock;
    sends ? mailbox->send(1, to) : mailbox->receive(1, from);
    mailbox->acquire();
    device.backend->finish();
    return clock.seconds();
  };
  transfer();  // the first also connects
  const double seconds = transfer();
  return {seconds, content_of(*device.backend, buffer) == pattern};
}

/// Every rank and the next in the pipeline's order are a link. The even ones go first, so that nobody waits for more
/// than one other.
void probe_chain(const World& world, Device& device, const Tensor& buffer, std::string& rate) {
  std::optional<int> corrupted_from;  // told at the end, or the other neighbour would wait out its deadline
  const std::vector<int> order = ranks_by_host(world.hosts());
  const auto place = std::ranges::find(order, world.rank()) - order.begin();
  for (const int parity : {0, 1}) {
    const auto link = place % 2 == parity ? place : place - 1;
    if (link < 0 || link + 1 >= world.size()) continue;
    const int low = order[link];
    const int high = order[link + 1];
    note_progress(fmt::format("testing the link between ranks {} and {}", low, high));
    const Delivery up = carry(world, device, buffer, low, high);
    const Delivery down = carry(world, device, buffer, high, low);
    if (!up.intact || !down.intact) corrupted_from = up.intact ? high : low;
    const double gigabytes = static_cast<double>(buffer.bytes()) / 1e9;
    if (low == world.rank()) {
      rate = fmt::format("{} to rank {}: {:.2f} GB/s there, {:.2f} GB/s back", device.transport->description(), high,
                         gigabytes / up.seconds, gigabytes / down.seconds);
    }
  }
  if (corrupted_from) fail("data from rank {} reached rank {} corrupted", *corrupted_from, world.rank());
}

void probe_sum(const World& world, Device& device, const Tensor& buffer, const Layout& layout) {
  std::vector<float> sum(buffer.columns);
  for (int replica = 0; replica < layout.replicas; ++replica) {
    const std::vector<float> part = pattern_of(layout.rank_of(replica, layout.stage_of(world.rank())), buffer.columns);
    std::ranges::transform(sum, part, sum.begin(), std::plus());
  }
  device.backend->upload(pattern_of(world.rank(), buffer.columns).data(), buffer);
  device.transport->sum_replicas(buffer);
  if (content_of(*device.backend, buffer) != sum) fail("a sum over the replicas came out wrong");
}

/// `connect` may exchange with all ranks; `probe` must not, since it can be given up at any point.
void prove_transport(World& world, const HardwareSettings& settings, Device& device, Checks& checks,
                     const std::function<void()>& connect, const std::function<void()>& probe) {
  if (device.uses_nccl) {
    std::string problem;
    try {
      connect();
      with_deadline(std::min(60.0, settings.timeout_seconds / 3), probe);
    } catch (const std::exception& error) {
      problem = error.what();
      note_progress("giving up NCCL after: " + problem);
      device.transport.reset();
    }
    const std::vector<std::string> problems = world.all_gather(problem);
    // Those that waited for a broken rank have less to tell than it has.
    const auto telling = std::ranges::max_element(problems, {}, &std::string::size);
    if (telling->empty()) return;
    checks.warn(
        fmt::format("NCCL failed its probe on rank {} ({}). Tensors go over MPI through host memory instead, "
                    "which is slower. hardware.transport = \"mpi\" skips the attempt",
                    telling - problems.begin(), *telling));
    device.transport.reset();
    device.uses_nccl = false;
  }
  if (!device.transport) device.transport = make_mpi_transport(world, *device.backend);
  connect();
  world.guard(probe);
}

}  // namespace

void open_links(World& world, const HardwareSettings& settings, Depth depth, Device& device, Checks& checks) {
  device.uses_nccl = settings.use_nccl && device.backend->kind() == DeviceKind::cuda && world.size() > 1;
  if (device.uses_nccl) configure_nccl(world, settings);
  const ProbeBuffer buffer(*device.backend, depth == Depth::full ? 8 * mebibyte : 256 * kibibyte);
  std::string rate;
  prove_transport(
      world, settings, device, checks,
      [&] {
        if (device.uses_nccl) device.transport = make_nccl_transport(world, *device.backend);
      },
      [&] { probe_chain(world, device, buffer.tensor, rate); });
  if (!rate.empty()) checks.note(rate);
}

void join_replicas(World& world, const HardwareSettings& settings, const Layout& layout, Device& device) {
  Checks checks(world);
  checks.run("links between replicas", [&] {
    const ProbeBuffer buffer(*device.backend, 256 * kibibyte);
    prove_transport(
        world, settings, device, checks, [&] { device.transport->join_replicas(layout); },
        [&] { probe_sum(world, device, buffer.tensor, layout); });
  });
  checks.enforce();
}

}  // namespace pptrain
