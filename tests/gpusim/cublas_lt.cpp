// cuBLASLt for bf16, fp16 and int8 factors, with the checks that its manual states. Matrices are column-major.

#include <cublasLt.h>
#include <dnnl.h>

#include <cstring>
#include <map>
#include <numeric>

#include "counters.hpp"
#include "fault.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "pptrain/backend/tensor.hpp"
#include "streams.hpp"

using namespace gpusim;

namespace {

struct Layout {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;

  pptrain::DType dtype() const {
    using enum pptrain::DType;
    static const std::map<cudaDataType, pptrain::DType> types{
        {CUDA_R_32F, f32}, {CUDA_R_16BF, bf16}, {CUDA_R_16F, f16}, {CUDA_R_8I, i8}, {CUDA_R_32I, i32}};
    return types.at(type);
  }
  int64_t offset_of(int64_t column, int64_t row = 0) const { return (column * leading + row) * size_of(dtype()); }
  int64_t bytes() const { return rows * columns * size_of(dtype()); }
  bool operator==(const Layout&) const = default;
};

struct Descriptor {
  bool whole_numbers = false;
  bool transpose_a = false;
  bool transpose_b = false;
};

struct Preference {
  uint64_t workspace_bytes = 0;
  std::map<int, uint32_t> alignments;  ///< 256 where none is set
};

/// What the heuristic relied on. It travels in cublasLtMatmulAlgo_t.
struct Algorithm {
  uint64_t shape;
  uint64_t workspace_bytes;
  std::array<uint32_t, 4> alignments;
};

template <class Own, class Handle>
Own& as(Handle handle) {
  return *reinterpret_cast<Own*>(handle);
}

template <class Handle, class Own>
cublasStatus_t create(Handle* handle, Own own) {
  *handle = reinterpret_cast<Handle>(new Own(std::move(own)));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Own, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &as<Own>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t read_attribute(const void* value, size_t bytes, T& result) {
  if (bytes != sizeof result) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&result, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Problem {
  Descriptor descriptor;
  Layout a;
  Layout b;
  Layout c;

  int64_t depth() const { return descriptor.transpose_a ? a.rows : a.columns; }
  std::string shape() const {
    return fmt::format("{}x{}x{} {}{} {},{},{} {} {}", c.rows, c.columns, depth(), descriptor.transpose_a ? 'T' : 'N',
                       descriptor.transpose_b ? 'T' : 'N', a.leading, b.leading, c.leading, name_of(a.dtype()),
                       name_of(c.dtype()));
  }
  cublasStatus_t check() const {
    const auto [m, k] = descriptor.transpose_a ? std::pair(a.columns, a.rows) : std::pair(a.rows, a.columns);
    const auto [depth_b, n] = descriptor.transpose_b ? std::pair(b.columns, b.rows) : std::pair(b.rows, b.columns);
    if (m != c.rows || n != c.columns || k != depth_b) return CUBLAS_STATUS_INVALID_VALUE;
    // "To use IMMA kernels": with the regular order of the data, only TN, and m and k multiples of 4.
    const bool int8 = a.type == CUDA_R_8I && c.type == CUDA_R_32I && descriptor.transpose_a &&
                      !descriptor.transpose_b && m % 4 == 0 && k % 4 == 0;
    const bool half = (a.type == CUDA_R_16F || (a.type == CUDA_R_16BF && current_card().architecture >= 80)) &&
                      (c.type == a.type || c.type == CUDA_R_32F);
    return a.type == b.type && (descriptor.whole_numbers ? int8 : half) ? CUBLAS_STATUS_SUCCESS
                                                                        : CUBLAS_STATUS_NOT_SUPPORTED;
  }
};

std::vector<float> widen(const void* matrix, const Layout& layout) {
  std::vector<float> values(layout.rows * layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column) {
    pptrain::convert(static_cast<const std::byte*>(matrix) + layout.offset_of(column), layout.dtype(),
                     &values[column * layout.rows], pptrain::DType::f32, layout.rows);
  }
  return values;
}

void matmul(const Problem& p, float alpha, const void* a, const void* b, float beta, const void* c, void* d) {
  std::vector<float> result = beta == 0 ? std::vector<float>(p.c.rows * p.c.columns) : widen(c, p.c);
  // oneDNN is row-major, so it gets the transposed problem.
  dnnl_sgemm(p.descriptor.transpose_b ? 'T' : 'N', p.descriptor.transpose_a ? 'T' : 'N', p.c.columns, p.c.rows,
             p.depth(), alpha, widen(b, p.b).data(), p.b.rows, widen(a, p.a).data(), p.a.rows, beta, result.data(),
             p.c.rows);
  for (int64_t column = 0; column < p.c.columns; ++column) {
    pptrain::convert(&result[column * p.c.rows], pptrain::DType::f32,
                     static_cast<std::byte*>(d) + p.c.offset_of(column), p.c.dtype(), p.c.rows);
  }
}

void multiply_whole(const Problem& p, int32_t alpha, const int8_t* a, const int8_t* b, int32_t beta, int32_t* d) {
  if (alpha != 1 || beta != 0) fault("scaling an int8 GEMM is not simulated");
  for (int64_t n = 0; n < p.c.columns; ++n) {
    for (int64_t m = 0; m < p.c.rows; ++m) {
      const int8_t* row = a + m * p.a.leading;
      d[n * p.c.leading + m] = std::inner_product(row, row + p.depth(), b + n * p.b.leading, 0);
    }
  }
}

void check_matrix(const void* matrix, const Layout& layout, uint32_t alignment) {
  require_device_memory(matrix, layout.offset_of(layout.columns - 1, layout.rows));
  if (reinterpret_cast<uintptr_t>(matrix) % alignment != 0)
    fault("a matrix is less aligned than cuBLASLt was promised");
  if (layout.offset_of(1) % 16 != 0) fault("a leading dimension of {} rules out the fast kernels", layout.leading);
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "the requested functionality is not supported" : "an invalid value";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<int>(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  const Layout own{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading};
  return rows == 0 || columns == 0 || leading < own.rows ? CUBLAS_STATUS_INVALID_VALUE : create(layout, own);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<Layout>(layout); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* descriptor, cublasComputeType_t sums,
                                        cudaDataType_t scale) {
  const bool whole = sums == CUBLAS_COMPUTE_32I && scale == CUDA_R_32I;
  const bool real = sums == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F;
  return whole || real ? create(descriptor, Descriptor{whole}) : CUBLAS_STATUS_NOT_SUPPORTED;
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t descriptor) { return destroy<Descriptor>(descriptor); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t descriptor, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  if (attribute != CUBLASLT_MATMUL_DESC_TRANSA && attribute != CUBLASLT_MATMUL_DESC_TRANSB) {
    fault("this attribute of a GEMM is not simulated");
  }
  int32_t operation = 0;
  const cublasStatus_t status = read_attribute(value, bytes, operation);
  auto& own = as<Descriptor>(descriptor);
  (attribute == CUBLASLT_MATMUL_DESC_TRANSA ? own.transpose_a : own.transpose_b) = operation != CUBLAS_OP_N;
  return status;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wish) { return create(wish, Preference{}); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wish) { return destroy<Preference>(wish); }

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wish,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t bytes) {
  auto& own = as<Preference>(wish);
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return read_attribute(value, bytes, own.workspace_bytes);
  return read_attribute(value, bytes, own.alignments[attribute]);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t descriptor,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wish, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  const Problem problem{as<Descriptor>(descriptor), as<Layout>(a), as<Layout>(b), as<Layout>(c)};
  if (as<Layout>(c) != as<Layout>(d)) fault("C and D in different layouts are not simulated");
  const auto& preference = as<Preference>(wish);
  Algorithm algorithm{std::hash<std::string>()(problem.shape()), preference.workspace_bytes, {}};
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto promised = preference.alignments.find(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + matrix);
    algorithm.alignments.at(matrix) = promised == preference.alignments.end() ? 256 : promised->second;
  }
  std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  *found = 1;
  return problem.check();
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t descriptor, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t /*d_layout*/,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  const Problem problem{as<Descriptor>(descriptor), as<Layout>(a_layout), as<Layout>(b_layout), as<Layout>(c_layout)};
  Algorithm algorithm{};
  std::memcpy(&algorithm, chosen, sizeof algorithm);
  if (algorithm.shape != std::hash<std::string>()(problem.shape())) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (workspace_bytes < algorithm.workspace_bytes || reinterpret_cast<uintptr_t>(workspace) % 256 != 0) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  require_device_memory(workspace, workspace_bytes);
  check_matrix(a, problem.a, algorithm.alignments[0]);
  check_matrix(b, problem.b, algorithm.alignments[1]);
  check_matrix(c, problem.c, algorithm.alignments[2]);
  check_matrix(d, problem.c, algorithm.alignments[3]);
  if (d == a || d == b) fault("a GEMM overwrites one of its factors");

  for (const Layout& matrix : {problem.a, problem.b, problem.c}) counters().bytes_of_next_launch += matrix.bytes();
  if (as<const int32_t>(beta) != 0) counters().bytes_of_next_launch += problem.c.bytes();
  note_launch(problem.shape(),
              std::min({problem.c.rows, problem.c.columns, problem.depth()}) < 64 ? "a thin GEMM" : "a GEMM");
  enqueue_work(stream, "a GEMM", [=, scale = as<const int32_t>(alpha), kept = as<const int32_t>(beta)] {
    std::memset(workspace, poison, std::min<size_t>(workspace_bytes, 16384));
    if (problem.descriptor.whole_numbers) {
      multiply_whole(problem, scale, static_cast<const int8_t*>(a), static_cast<const int8_t*>(b), kept,
                     static_cast<int32_t*>(d));
    } else {
      matmul(problem, std::bit_cast<float>(scale), a, b, std::bit_cast<float>(kept), c, d);
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
