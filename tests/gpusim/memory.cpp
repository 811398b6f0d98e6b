#include "memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <memory>

#include "counters.hpp"
#include "fault.hpp"
#include "machine.hpp"

namespace gpusim {
namespace {

constexpr size_t page = 4096;
constexpr int64_t context_bytes = int64_t{400} << 20U;

using Blocks = std::map<const void*, std::unique_ptr<FencedBlock>, std::greater<>>;
Blocks device_blocks;
Blocks pinned_blocks;
int64_t allocated_bytes = 0;
int64_t library_bytes = 0;
bool is_open = false;

int64_t used_bytes() { return context_bytes + library_bytes + allocated_bytes; }

void note_use() {
  counters().peak_bytes = std::max(counters().peak_bytes, allocated_bytes);
  counters().peak_used_bytes = std::max(counters().peak_used_bytes, used_bytes());
}

size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

bool holds(const Blocks& blocks, const void* start, size_t bytes) {
  const auto below = blocks.lower_bound(start);
  return below != blocks.end() && below->second->holds(start, bytes);
}

FencedBlock& add(Blocks& blocks, size_t bytes) {
  auto block = std::make_unique<FencedBlock>(bytes, 256);
  return *blocks.emplace(block->data(), std::move(block)).first->second;
}

void on_signal(int signal) {
  // The alignment sanitizer traps with an illegal instruction.
  if (signal != SIGSEGV) report_fault("a misaligned access");
  report_fault(is_open ? "an access out of bounds" : "device memory was touched from the host, or a pointer is wild");
}

void set_open(bool open) {
  if (std::exchange(is_open, open) == open) return;
  for (const auto& [start, block] : device_blocks) block->set_accessible(open);
}

}  // namespace

FencedBlock::FencedBlock(size_t bytes, size_t alignment) : bytes_(bytes), inner_bytes_(round_up(bytes, page)) {
  void* mapped = mmap(nullptr, inner_bytes_ + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) fault("the simulator cannot map {} bytes", bytes);
  inner_ = static_cast<std::byte*>(mapped) + page;
  data_ = inner_ + inner_bytes_ - round_up(bytes, alignment);
  madvise(inner_, inner_bytes_, MADV_HUGEPAGE);  // it makes changing the protection a hundred times faster
  set_accessible(true);
}

FencedBlock::~FencedBlock() { munmap(inner_ - page, inner_bytes_ + 2 * page); }

bool FencedBlock::holds(const void* start, size_t bytes) const {
  return start >= data_ && static_cast<const std::byte*>(start) + bytes <= data_ + bytes_;
}

void FencedBlock::set_accessible(bool accessible) const {
  mprotect(inner_, inner_bytes_, accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void FencedBlock::fold() const {
  constexpr size_t period = size_t{16} << 20U;
  const int pages = memfd_create("gpusim", 0);
  if (ftruncate(pages, period) != 0) fault("the simulator cannot make shared pages");
  for (size_t first = 0; first < inner_bytes_; first += period) {
    if (mmap(inner_ + first, std::min(period, inner_bytes_ - first), PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED | MAP_POPULATE, pages, 0) == MAP_FAILED)
      fault("the simulator cannot map {} bytes", bytes_);
  }
  close(pages);
}

void FencedBlock::fill_with_poison() const { std::memset(inner_, poison, inner_bytes_); }

bool FencedBlock::margins_intact() const {
  const auto untouched = [](std::byte value) { return value == std::byte{poison}; };
  return std::all_of(inner_, data_, untouched) && std::all_of(data_ + bytes_, inner_ + inner_bytes_, untouched);
}

int64_t free_device_bytes() { return current_card().total_bytes - current_card().foreign_bytes - used_bytes(); }

bool take_library_memory(int64_t bytes) {
  if (bytes > free_device_bytes()) return false;
  library_bytes += bytes;
  note_use();
  return true;
}

void return_library_memory(int64_t bytes) { library_bytes -= bytes; }

void* allocate_device(size_t bytes) {
  for (const int signal : {SIGSEGV, SIGILL, SIGTRAP}) std::signal(signal, on_signal);
  if (static_cast<int64_t>(bytes) > free_device_bytes()) return nullptr;
  allocated_bytes += static_cast<int64_t>(bytes);
  note_use();
  const FencedBlock& block = add(device_blocks, bytes);
  if (!dry()) block.fill_with_poison();
  block.set_accessible(is_open);
  counters().launches_before_last_allocation = counters().launches;
  ++counters().allocations;
  return block.data();
}

void free_device(void* start) {
  const auto entry = device_blocks.extract(start);
  if (!entry) fault("cudaFree of what cudaMalloc did not return");
  entry.mapped()->set_accessible(true);
  if (!dry() && !entry.mapped()->margins_intact())
    fault("something wrote out of bounds, beside a block that is now freed");
  allocated_bytes -= static_cast<int64_t>(entry.mapped()->size());
}

bool is_device_memory(const void* start, size_t bytes) { return holds(device_blocks, start, bytes); }

void require_device_memory(const void* start, size_t bytes) {
  if (!is_device_memory(start, bytes)) fault("{} bytes at {} are not within a block of device memory", bytes, start);
}

void open_device_memory() { set_open(true); }
void close_device_memory() { set_open(false); }

void* allocate_pinned(size_t bytes) {
  const FencedBlock& block = add(pinned_blocks, bytes);
  if (dry() && pretended_host_bytes()) block.fold();
  int64_t pinned = 0;
  for (const auto& [start, held] : pinned_blocks) pinned += static_cast<int64_t>(held->size());
  counters().peak_pinned_bytes = std::max(counters().peak_pinned_bytes, pinned);
  return block.data();
}

void free_pinned(void* start) { pinned_blocks.erase(start); }
bool is_pinned_memory(const void* start, size_t bytes) { return holds(pinned_blocks, start, bytes); }

}  // namespace gpusim
