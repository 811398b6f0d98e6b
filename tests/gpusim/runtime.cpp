// The functions of the CUDA runtime that pptrain calls.

#include <cuda_runtime_api.h>

#include <cstring>
#include <memory>

#include "counters.hpp"
#include "fault.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "streams.hpp"

using namespace gpusim;

struct CUevent_st {
  /// Whether the latest record was reached. A wait keeps the record that it saw.
  std::shared_ptr<bool> reached = std::make_shared<bool>(true);
  bool asked = true;
  int64_t milliseconds = 0;
};

namespace {

int driver_version() { return std::stoi(setting("GPUSIM_DRIVER", std::to_string(CUDART_VERSION).c_str())); }

/// It only counts launches and its own readings, so that all that follows from it repeats, and nobody takes it for a
/// GPU's time. A launch is so slow that loops which grow until they can be timed end at their smallest size.
int64_t read_clock() {
  static int64_t readings = 0;
  const bool throttled = setting("GPUSIM_THROTTLED_CARD") == std::to_string(current_card().number);
  return ++readings + counters().launches * (throttled ? 40 : 20);
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "simulated error";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = std::stoi(setting("GPUSIM_TOOLKIT", "13000"));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (driver_version() / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = static_cast<int>(visible_cards().size());
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  const Card& card = visible_cards().at(index);
  *properties = {};
  std::strncpy(properties->name, "simulated", sizeof properties->name);
  properties->uuid.bytes[15] = static_cast<char>(card.number);
  properties->major = card.architecture / 10;
  properties->minor = card.architecture % 10;
  properties->totalGlobalMem = card.total_bytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  const Card& card = visible_cards().at(index);
  const bool is_hopper = card.architecture == 90;
  if (attribute == cudaDevAttrKernelExecTimeout) {
    *value = setting("GPUSIM_DISPLAY_CARD") == std::to_string(card.number) ? 1 : 0;
  } else if (attribute == cudaDevAttrMultiProcessorCount) {
    *value = is_hopper ? 132 : 82;  // of an H100 and an RTX 3090
  } else if (attribute == cudaDevAttrMaxSharedMemoryPerMultiprocessor) {
    *value = 1024 * (card.architecture == 75 ? 64 : card.architecture == 80 ? 164 : is_hopper ? 228 : 100);
  } else {
    fault("this attribute of a device is not simulated");
  }
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= std::ssize(visible_cards())) return cudaErrorInvalidDevice;
  current_card_index() = index;
  return free_device_bytes() < 0 ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = free_device_bytes();
  *total = current_card().total_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** block, size_t bytes) {
  *block = allocate_device(bytes);
  return *block ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* block) {
  finish_all_streams();
  free_device(block);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned /*flags*/) {
  *block = allocate_pinned(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* block) {
  finish_all_streams();
  free_pinned(block);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  const bool for_the_host = kind == cudaMemcpyDeviceToHost;
  if (kind == cudaMemcpyDefault) kind = is_device_memory(from, bytes) ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
  const auto require = [&](const void* start, bool on_host) {
    if (!on_host) return require_device_memory(start, bytes);
    if (!is_pinned_memory(start, bytes)) fault("a copy with host memory that is not pinned would wait for the stream");
  };
  require(from, kind == cudaMemcpyHostToDevice);
  require(to, kind == cudaMemcpyDeviceToHost);
  if (dry() && for_the_host) std::memset(to, 0, bytes);
  enqueue_work(stream, "a copy", [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  require_device_memory(start, bytes);
  enqueue_work(stream, "a memset", [=] { std::memset(start, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = create_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  destroy_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {std::make_shared<bool>(false), false, read_clock()};
  enqueue(stream, "an event", [reached = event->reached] { return *reached = true; });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = static_cast<float>(end->milliseconds - start->milliseconds);
  return *start->reached && *end->reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  enqueue(stream, "a wait", [reached = event->reached] { return *reached; });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (!std::exchange(event->asked, true)) ++counters().host_waits;
  return advance_until([&] { return *event->reached; }) ? cudaSuccess : cudaErrorNotReady;
}
