#include "streams.hpp"

#include <algorithm>
#include <deque>
#include <set>
#include <thread>

#include "counters.hpp"
#include "fault.hpp"
#include "machine.hpp"
#include "memory.hpp"

struct CUstream_st {
  std::deque<std::pair<const char*, gpusim::Task>> queue;
};

namespace gpusim {
namespace {

std::vector<std::unique_ptr<CUstream_st>> streams;

bool run_next(CUstream_st& stream) {
  if (stream.queue.empty()) return false;
  const char* outer = std::exchange(running(), stream.queue.front().first);
  const bool finished = stream.queue.front().second();
  running() = outer;
  if (finished) stream.queue.pop_front();
  return finished;
}

void finish(const std::function<bool()>& done) {
  while (!advance_until(done)) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

}  // namespace

cudaStream_t create_stream() { return streams.emplace_back(std::make_unique<CUstream_st>()).get(); }

void destroy_stream(cudaStream_t stream) {
  finish([&] { return stream->queue.empty(); });
  std::erase_if(streams, [&](const auto& owned) { return owned.get() == stream; });
}

void enqueue(cudaStream_t stream, const char* name, Task task) {
  if (!stream) fault("{} uses the default stream", name);
  stream->queue.emplace_back(name, std::move(task));
}

void enqueue_work(cudaStream_t stream, const char* name, std::function<void()> work) {
  static const std::string broken = setting("GPUSIM_SKIP_KERNEL");
  if (dry() || name == broken) return;
  enqueue(stream, name, [work = std::move(work)] {
    open_device_memory();
    work();
    return true;
  });
}

bool advance_until(const std::function<bool()>& done) {
  for (bool moved = true; !done() && std::exchange(moved, false);) {
    std::shuffle(streams.begin(), streams.end(), random_source());
    for (const auto& stream : streams) {
      while (!done() && run_next(*stream)) moved = true;
    }
  }
  close_device_memory();
  return done();
}

void finish_all_streams() {
  finish([] { return std::ranges::all_of(streams, [](const auto& stream) { return stream->queue.empty(); }); });
}

int& transfers_in_flight() {
  static int count = 0;
  return count;
}

void note_launch(const std::string& kernel, const char* name) {
  static std::set<std::string> loaded;
  ++counters().launches;
  Counters::Traffic& traffic = counters().by_kernel[name];
  ++traffic.launches;
  traffic.bytes += std::exchange(counters().bytes_of_next_launch, 0);
  if (loaded.insert(kernel).second && transfers_in_flight() > 0) {
    fault("the first launch of \"{}\" ({}) comes while a transfer is in flight", name, kernel);
  }
}

}  // namespace gpusim
