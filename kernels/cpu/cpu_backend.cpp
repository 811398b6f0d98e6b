#include "cpu_backend.hpp"

#include <dnnl.h>
#include <omp.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cstring>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "avx2_gemm.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/kernels/cpu.hpp"

namespace pptrain {

std::unique_ptr<Backend> make_cpu_backend(int ranks_on_host) {
#ifdef PPTRAIN_AVX2
  if (!__builtin_cpu_supports("avx2")) {
    refuse("hardware.device: this build trains on the CPU with AVX2, which this one lacks. Run tools/build on it");
  }
#endif
  return std::make_unique<cpu::CpuBackend>(ranks_on_host);
}

namespace cpu {

CpuBackend::CpuBackend(int ranks_on_host) : ranks_on_host_(ranks_on_host) {
#ifdef __SSE__
  // Softmax makes subnormal numbers, which slow matmuls many times over on some processors.
#pragma omp parallel
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
}

std::string CpuBackend::description() const {
  const int threads = omp_get_max_threads();
  return fmt::format("CPU ({}), {} thread{}", processor_name(), threads, threads == 1 ? "" : "s");
}

int64_t CpuBackend::free_bytes() const { return available_host_bytes() / ranks_on_host_; }

int64_t CpuBackend::used_bytes() const {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kibibyte;
}

DeviceMemory CpuBackend::allocate(int64_t bytes) {
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) {
    refuse("cannot allocate {} of host memory. Lower hardware.memory_limit", format_bytes(bytes));
  }
  madvise(block, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(block), [bytes](std::byte* start) { munmap(start, bytes); }};
}

std::unique_ptr<CopyStream> CpuBackend::make_copy_stream() {
  struct SynchronousCopies final : CopyStream {
    void copy(const Tensor& from, const Tensor& to) override { std::memcpy(to.data, from.data, from.bytes()); }
    void acquire() override {}
  };
  return std::make_unique<SynchronousCopies>();
}

void CpuBackend::upload(const void* source, const Tensor& destination) {
  expect(destination.dense(), "a dense tensor");
  std::memcpy(destination.data, source, destination.bytes());
}

void CpuBackend::download(const Tensor& source, void* destination) {
  expect(source.dense(), "a dense tensor");
  std::memcpy(destination, source.data, source.bytes());
}

void CpuBackend::zero(const Tensor& tensor) {
  expect(tensor.dense(), "a dense tensor");
  std::memset(tensor.data, 0, tensor.bytes());
}

void CpuBackend::matmul(const MatmulOperand& left, const MatmulOperand& right, float scale, const Tensor& result,
                        Write write) {
  check_matmul_shapes(left, right, result);
  expect(result.type != DType::i32 || (!left.transposed && right.transposed && scale == 1 && write == Write::replace),
         "an int8 matmul to be input x weights^T");
  note_progress();  // a large model's layer can take minutes here
#ifdef PPTRAIN_AVX2
  // With any newer instructions, oneDNN is faster.
  if (result.type == DType::i32 && dnnl_get_effective_cpu_isa() == dnnl_cpu_isa_avx2)
    return avx2_int8_gemm(left.matrix, right.matrix, result);
#endif
  const char left_form = left.transposed ? 'T' : 'N';
  const char right_form = right.transposed ? 'T' : 'N';
  const float beta = write == Write::add ? 1.0F : 0.0F;
  const int32_t no_offset = 0;
  const dnnl_status_t status =
      result.type == DType::i32
          ? dnnl_gemm_u8s8s32(left_form, right_form, 'F', result.rows, result.columns, left.columns(), scale,
                              left.matrix.row<uint8_t>(), left.matrix.stride, input_offset, right.matrix.row<int8_t>(),
                              right.matrix.stride, 0, beta, result.row<int32_t>(), result.stride, &no_offset)
          : dnnl_sgemm(left_form, right_form, result.rows, result.columns, left.columns(), scale,
                       left.matrix.row<float>(), left.matrix.stride, right.matrix.row<float>(), right.matrix.stride,
                       beta, result.row<float>(), result.stride);
  expect(status == dnnl_success, "oneDNN to accept a matmul");
}

}  // namespace cpu
}  // namespace pptrain
