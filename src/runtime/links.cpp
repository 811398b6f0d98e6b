#include "links.hpp"

#include <algorithm>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

/// NCCL reads its variables once a process, so this comes before its first call. The user's own values win.
void configure_nccl(const World& world, const HardwareSettings& settings) {
  // Otherwise each algorithm takes its memory at its first use, and a small probe does not use those of a large sum.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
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
  const auto transfer_buffer = device.transport->open(buffer);
  sends ? device.backend->upload(pattern.data(), buffer) : device.backend->zero(buffer);
  transfer_buffer->release();
  const auto transfer = [&] {
    const Stopwatch clock;
    sends ? transfer_buffer->send(1, to) : transfer_buffer->receive(1, from);
    transfer_buffer->acquire();
    device.backend->finish();
    return clock.seconds();
  };
  transfer();  // the first also connects
  const double seconds = transfer();
  return {seconds, content_of(*device.backend, buffer) == pattern};
}

using Link = std::pair<int, int>;

/// The links of `ring` that `rank` is an end of. The even ones come first, so that nobody waits for a long chain of
/// others. The link from the last to the first is for interleaved schedules.
std::vector<Link> links_of(int rank, const std::vector<int>& ring) {
  std::vector<Link> links;
  for (const size_t parity : {0, 1}) {
    for (size_t place = parity; place + 1 < ring.size(); place += 2) links.emplace_back(ring[place], ring[place + 1]);
  }
  if (ring.size() > 2) links.emplace_back(ring.back(), ring.front());
  std::erase_if(links, [&](const Link& link) { return link.first != rank && link.second != rank; });
  return links;
}

/// Returns the rate to the next rank, as text.
std::string probe_ring(const World& world, Device& device, const Tensor& buffer, const std::vector<int>& ring) {
  std::string rate;
  std::optional<int> corrupted_from;  // reported last, or the other neighbour would wait until its deadline
  for (const auto& [from, to] : links_of(world.rank(), ring)) {
    note_progress(fmt::format("testing the link between ranks {} and {}", from, to));
    const Delivery there = carry(world, device, buffer, from, to);
    const Delivery back = carry(world, device, buffer, to, from);
    if (!there.intact || !back.intact) corrupted_from = there.intact ? to : from;
    const double gigabytes = static_cast<double>(buffer.bytes()) / 1e9;
    if (from == world.rank()) {
      rate = fmt::format("{} to rank {}: {:.2f} GB/s there, {:.2f} GB/s back", device.transport->description(), to,
                         gigabytes / there.seconds, gigabytes / back.seconds);
    }
  }
  if (corrupted_from) fail("data from rank {} reached rank {} corrupted", *corrupted_from, world.rank());
  return rate;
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

/// `connect` may exchange with all ranks; `probe` must not, since it can be abandoned at any point.
void probe_or_fall_back(World& world, const HardwareSettings& settings, Device& device, Checks& checks,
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
    // The broken rank's message is the longest, since the ranks that waited for it only timed out.
    const auto longest = std::ranges::max_element(problems, {}, &std::string::size);
    if (longest->empty()) return;
    checks.warn(
        fmt::format("NCCL failed its probe on rank {} ({}). Tensors go over MPI through host memory instead, "
                    "which is slower. hardware.transport = \"mpi\" skips the attempt",
                    longest - problems.begin(), *longest));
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
  probe_or_fall_back(
      world, settings, device, checks,
      [&] {
        if (device.uses_nccl) device.transport = make_nccl_transport(world, *device.backend);
      },
      [&] { rate = probe_ring(world, device, buffer.tensor, ranks_by_host(world.hosts())); });
  if (!rate.empty()) checks.note(rate);
}

void join_replicas(World& world, const HardwareSettings& settings, const Layout& layout, Device& device) {
  Checks checks(world);
  checks.run("links between replicas", [&] {
    const ProbeBuffer buffer(*device.backend, 256 * kibibyte);
    std::vector<int> pipeline(layout.stages);
    for (int stage = 0; stage < layout.stages; ++stage)
      pipeline[stage] = layout.rank_of(layout.replica_of(world.rank()), stage);
    if (layout.stages > 2) {
      probe_or_fall_back(
          world, settings, device, checks, [] {}, [&] { probe_ring(world, device, buffer.tensor, pipeline); });
    }
    probe_or_fall_back(
        world, settings, device, checks, [&] { device.transport->join_replicas(layout); },
        [&] { probe_sum(world, device, buffer.tensor, layout); });
  });
  checks.enforce();
}

}  // namespace pptrain
