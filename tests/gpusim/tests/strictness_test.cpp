// Each kind of fault that the simulator promises to catch.

#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "device.hpp"

using namespace pptrain::cuda;
using gpusim::testing::Device;

namespace {

/// The message of the fault that `work` causes in a child process.
std::string fault_of(const std::function<void()>& work) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDERR_FILENO);
    work();
    _exit(0);
  }
  close(ends[1]);
  int status = 0;
  waitpid(child, &status, 0);
  std::string message(1000, ' ');
  message.resize(read(ends[0], message.data(), message.size()));
  close(ends[0]);
  return WEXITSTATUS(status) == gpusim::fault_status ? message : "no fault";
}

void check_fault(const std::function<void()>& work, std::string_view wanted) {
  const std::string message = fault_of(work);
  CHECK_MESSAGE(message.find(wanted) != std::string::npos, message);
}

void check_kernel_fault(void (*kernel)(float*), std::string_view wanted, unsigned threads = 64, size_t shared = 256) {
  check_fault([&] { Device(100).run(kernel, threads, shared); }, wanted);
}

template <bool with_barrier>
void reverse_kernel(float* out) {
  shared_memory<float>()[threadIdx.x] = 1;
  if (with_barrier) __syncthreads();
  out[threadIdx.x] = shared_memory<float>()[63 - threadIdx.x];
}

void early_read_kernel(float* out) {
  if (threadIdx.x > 0) return;
  out[0] = *shared_memory<float>() = 7;
  ptx::copy_async(shared_memory<float>(), out);
  out[4] = *shared_memory<float>();
  ptx::wait_for_copies();
  out[5] = *shared_memory<float>();
}

}  // namespace

TEST_CASE("a missing barrier gives NaN") {
  CHECK(Device(64).run(reverse_kernel<true>, 64, 256) == std::vector<float>(64, 1));
  CHECK(std::ranges::count(Device(64).run(reverse_kernel<false>, 64, 256), 1) == 32);
}

TEST_CASE("fresh memory, and a copy that was not waited for, read as NaN") {
  if (ptx::is_turing()) return;
  const std::vector<float> result = Device(8).run(early_read_kernel, 32, 16);
  CHECK(std::isnan(result[4]));
  CHECK(result[5] == 7);
  CHECK(std::isnan(result[6]));
}

TEST_CASE("streams are ordered by events alone") {
  const auto ones_in_20_runs = [](bool wait) {
    Device device(32);
    const Owned<cudaStream_t> other = make_stream(false);
    int ones = 0;
    for (int run = 0; run < 20; ++run) {
      device.backend->zero(device.tensor);
      device.backend->finish();
      Event written;
      launch(
          +[](float* out) { out[threadIdx.x] = 1; }, {"a test", other.get(), 1, 32}, device.data());
      written.record(other.get());
      if (wait) written.hold_back(device.stream());
      ones += static_cast<int>(device.read()[0]);
      written.wait_on_host();
    }
    return ones;
  };
  CHECK(ones_in_20_runs(true) == 20);
  CHECK(ones_in_20_runs(false) < 20);
}

TEST_CASE("bad accesses fault") {
  check_kernel_fault([](float* out) { out[100] = 1; }, "out of bounds");
  check_kernel_fault([](float* out) { out[-1] = 1; }, "out of bounds");
  check_kernel_fault([](float* out) { out[0] = out[200]; }, "out of bounds");
  check_kernel_fault([](float* /*out*/) { shared_memory<float>()[64] = 1; }, "out of bounds");
  check_kernel_fault([](float* out) { *reinterpret_cast<float4*>(out + 1) = float4{}; }, "misaligned");
  check_kernel_fault([](float* out) { *reinterpret_cast<uint4*>(out) = *reinterpret_cast<uint4*>(out + 6); },
                     "misaligned");
  check_kernel_fault([](float* out) { ptx::copy_async(shared_memory<float>(), out + 1); },
                     ptx::is_turing() ? "needs sm_80" : "misaligned");
  check_fault([] { *static_cast<volatile float*>(Device(4).data()) = 1; }, "from the host");
  check_fault(
      [] {
        float host = 0;
        launch(
            +[](float* /*out*/) {}, {"a test", Device(4).stream(), 1, 32}, &host);
      },
      "not within a block of device memory");
}

TEST_CASE("bad launches and divergence fault") {
  check_kernel_fault([](float* /*out*/) {}, "1056 threads", 1056);
  check_kernel_fault([](float* /*out*/) {}, "shared memory", 32, 99 * 1024 + 16);
  check_kernel_fault([](float* /*out*/) { threadIdx.x < 32 ? __syncthreads() : void(); }, "others wait at a barrier");
  check_kernel_fault([](float* out) { out[0] = threadIdx.x < 5 ? __shfl_xor_sync(~0U, 1.0F, 1) : 0; }, "diverge");
}

TEST_CASE("a kernel's first launch beside a transfer faults") {
  check_fault(
      [] {
        const Device device(64);
        gpusim::transfers_in_flight() = 1;
        device.run([](float* out) { *out = 3; }, 32);
      },
      "first launch");
}
