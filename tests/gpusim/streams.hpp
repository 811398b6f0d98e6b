#pragma once

// Work is only queued. It runs when the host asks whether it is done, and then each stream runs as far as it can,
// in random order. So whatever is not ordered by an event will sooner or later run in the wrong order.

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace gpusim {

/// Returns false while it is blocked, and is then called again.
using Task = std::function<bool()>;

cudaStream_t create_stream();
void destroy_stream(cudaStream_t stream);
void enqueue(cudaStream_t stream, const char* name, Task task);
/// Work that touches device memory and never blocks. A dry run skips it.
void enqueue_work(cudaStream_t stream, const char* name, std::function<void()> work);

/// Runs queued work until `done`, or until all streams are blocked.
bool advance_until(const std::function<bool()>& done);
void finish_all_streams();

/// Counts a launch. CUDA loads a kernel at its first, which can deadlock against a transfer in flight.
void note_launch(const std::string& kernel, const char* name);
int& transfers_in_flight();

}  // namespace gpusim
