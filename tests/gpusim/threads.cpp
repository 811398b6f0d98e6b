#include "threads.hpp"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstring>
#include <numeric>
#include <span>

#include "machine.hpp"
#include "memory.hpp"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace gpusim {
namespace {

using boost::context::fiber;

constexpr unsigned most_threads = 1024;
constexpr size_t vector_bytes = 16;

enum class State : uint8_t { in_warp_operation, at_barrier, ended };

struct AsyncCopy {
  void* to;
  const void* from;
  int64_t group;
  int bytes;
};

struct Thread {
  fiber resume;
  State state = State::ended;
  WarpOperation operation = nullptr;
  void* operands = nullptr;
  std::vector<AsyncCopy> copies;
  int64_t committed_groups = 0;
};

// Never destroyed: a fiber that is destroyed unwinds, which a process that ends need not wait for.
auto& all_threads = *new std::array<Thread, most_threads>;
Thread* current = nullptr;
fiber scheduler;
const std::function<void()>* current_kernel = nullptr;
const FencedBlock* shared = nullptr;

void pause(State state) {
  current->state = state;
  scheduler = std::move(scheduler).resume();
}

/// A fiber runs one thread after another, since making one costs far more than a small kernel.
fiber serve(fiber&& caller) {
  scheduler = std::move(caller);
  for (;;) {
    (*current_kernel)();
    if (!current->copies.empty()) fault("a thread ended with a cp.async that it never waited for");
    pause(State::ended);
  }
}

/// Returns where the warp stopped: at a barrier, or at its end.
State run_warp(unsigned warp, bool backward) {
  const std::span threads = std::span(all_threads).subspan(size_t{warp} * lanes, lanes);
  for (;;) {
    std::array<void*, lanes> operands{};
    for (unsigned turn = 0; turn < lanes; ++turn) {
      const unsigned lane = backward ? lanes - 1 - turn : turn;
      current = &threads[lane];
      threadIdx = {warp * lanes + lane, 0, 0};
      current->resume = std::move(current->resume).resume();
      operands[lane] = current->operands;
    }
    const Thread& first = threads.front();
    for (const Thread& thread : threads) {
      if (thread.state != first.state || thread.operation != first.operation) {
        fault("the lanes of warp {} in block {} diverge at a barrier or a warp-wide operation", warp, blockIdx.x);
      }
    }
    if (first.state != State::in_warp_operation) return first.state;
    first.operation(operands);
  }
}

void run_block(std::vector<unsigned>& warps) {
  shared->fill_with_poison();
  for (size_t ended = 0; ended < warps.size();) {
    std::shuffle(warps.begin(), warps.end(), random_source());
    for (const unsigned warp : warps) ended += run_warp(warp, random_source()() % 2 == 0) == State::ended ? 1 : 0;
    if (ended > 0 && ended < warps.size())
      fault("some warps of block {} end while others wait at a barrier", blockIdx.x);
  }
}

}  // namespace

void check_launch_limits(dim3 blocks, unsigned threads, size_t shared_bytes) {
  const size_t most_shared = size_t{current_card().architecture == 75 ? 64U : 99U} * 1024;
  if (threads == 0 || threads > most_threads || threads % lanes != 0) fault("a block of {} threads", threads);
  if (blocks.x == 0 || blocks.x > INT32_MAX || std::min(blocks.y, blocks.z) == 0 ||
      std::max(blocks.y, blocks.z) > 65535) {
    fault("a grid of {} x {} x {} blocks", blocks.x, blocks.y, blocks.z);
  }
  if (shared_bytes > most_shared) fault("{} bytes of shared memory", shared_bytes);
}

void run_grid(dim3 blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  for (Thread& thread : std::span(all_threads).first(threads)) {
    if (!thread.resume)
      thread.resume = fiber(std::allocator_arg, boost::context::protected_fixedsize_stack(65536), serve);
  }
  const FencedBlock block_memory(shared_bytes, vector_bytes);
  shared = &block_memory;
  current_kernel = &kernel;
  gridDim = blocks;
  blockDim = threads;
  std::vector<unsigned> warps(threads / lanes);
  std::iota(warps.begin(), warps.end(), 0);
  std::vector<unsigned> order(size_t{blocks.x} * blocks.y * blocks.z);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_source());
  for (const unsigned block : order) {
    blockIdx = {block % blocks.x, block / blocks.x % blocks.y, block / blocks.x / blocks.y};
    run_block(warps);
    if (!block_memory.margins_intact()) fault("a write out of bounds of shared memory");
  }
}

void wait_at_barrier() { pause(State::at_barrier); }

void join_warp(WarpOperation operation, void* operands) {
  current->operation = operation;
  current->operands = operands;
  pause(State::in_warp_operation);
  current->operation = nullptr;
}

uint32_t largest_in_warp(uint32_t value) {
  const auto share_largest = [](const std::array<void*, lanes>& all) {
    uint32_t largest = 0;
    for (void* own : all) largest = std::max(largest, *static_cast<uint32_t*>(own));
    for (void* own : all) *static_cast<uint32_t*>(own) = largest;
  };
  join_warp(share_largest, &value);
  return value;
}

void* shared_block() { return shared->data(); }

void require_shared_vector(const void* address, int bytes) {
  if (!shared->holds(address, bytes)) fault("an access out of bounds of shared memory");
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fault("a misaligned access to shared memory");
}

void start_async_copy(void* to, std::optional<const void*> global, int bytes) {
  alignas(vector_bytes) static constexpr std::array<std::byte, vector_bytes> zeros{};
  const void* from = global.value_or(zeros.data());
  require_shared_vector(to, bytes);
  if (global) require_device_memory(from, bytes);
  if (reinterpret_cast<uintptr_t>(from) % bytes != 0) fault("a misaligned cp.async");
  // The data may arrive at any moment up to the wait, so until then neither the old nor the new may be read.
  std::memset(to, poison, bytes);
  current->copies.push_back({to, from, current->committed_groups, bytes});
}

void commit_async_copies() { ++current->committed_groups; }

void finish_async_copies(int pending) {
  std::erase_if(current->copies, [&](const AsyncCopy& copy) {
    const bool due = copy.group < current->committed_groups - pending;
    if (due) std::memcpy(copy.to, copy.from, copy.bytes);
    return due;
  });
}

}  // namespace gpusim
