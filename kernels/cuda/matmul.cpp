// cuBLASLt's matrices are column-major, so it sees each of ours transposed, and computes result^T = right^T x left^T.

#include "matmul.hpp"

#include <cublasLt.h>

#include <bit>

#include "pptrain/base/error.hpp"
#include "pptrain/kernels/nvidia_library.hpp"

#define LT(function) PPTRAIN_NVIDIA(cublas_lt, function)

namespace pptrain::cuda {
namespace {

// Of any slice of a tensor. Unless told, the heuristic assumes 256.
constexpr uint32_t alignment = 16;

void check_lt(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt failed: {}. Run `pptrain doctor` on this machine", LT(cublasLtGetStatusString)(status));
}

cudaDataType_t library_type(DType type) {
  static const std::map<DType, cudaDataType_t> types{{DType::f32, CUDA_R_32F},
                                                     {DType::bf16, CUDA_R_16BF},
                                                     {DType::f16, CUDA_R_16F},
                                                     {DType::i8, CUDA_R_8I},
                                                     {DType::i32, CUDA_R_32I}};
  return types.at(type);
}

Owned<cublasLtMatrixLayout_t> layout_of(const Tensor& matrix) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_lt(
      LT(cublasLtMatrixLayoutCreate)(&layout, library_type(matrix.type), matrix.columns, matrix.rows, matrix.stride));
  return {layout, LT(cublasLtMatrixLayoutDestroy)};
}

Owned<cublasLtMatmulDesc_t> describe(const MatmulOperand& left, const MatmulOperand& right) {
  cublasLtMatmulDesc_t descriptor = nullptr;
  const bool whole = left.matrix.type == DType::i8;
  check_lt(LT(cublasLtMatmulDescCreate)(&descriptor, whole ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                        whole ? CUDA_R_32I : CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t side, const MatmulOperand& factor) {
    const int32_t operation = factor.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check_lt(LT(cublasLtMatmulDescSetAttribute)(descriptor, side, &operation, sizeof operation));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, right);
  set(CUBLASLT_MATMUL_DESC_TRANSB, left);
  return {descriptor, LT(cublasLtMatmulDescDestroy)};
}

Owned<cublasLtMatmulPreference_t> make_preference(uint64_t most_workspace) {
  cublasLtMatmulPreference_t preference = nullptr;
  check_lt(LT(cublasLtMatmulPreferenceCreate)(&preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_lt(LT(cublasLtMatmulPreferenceSetAttribute)(preference, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace);
  // The other ways to split a sum round its parts to 16 bits.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto side : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(side, alignment);
  }
  return {preference, LT(cublasLtMatmulPreferenceDestroy)};
}

}  // namespace

struct CublasMatmul::Library {
  Owned<cublasLtHandle_t> handle;
  Owned<cublasLtMatmulPreference_t> preference;
};

struct CublasMatmul::Recipe {
  Recipe(const Library& library, const MatmulOperand& left_factor, const MatmulOperand& right_factor,
         const Tensor& result_matrix)
      : descriptor(describe(left_factor, right_factor)),
        left(layout_of(left_factor.matrix)),
        right(layout_of(right_factor.matrix)),
        result(layout_of(result_matrix)) {
    int found = 0;
    check_lt(LT(cublasLtMatmulAlgoGetHeuristic)(library.handle.get(), descriptor.get(), right.get(), left.get(),
                                                result.get(), result.get(), library.preference.get(), 1, &choice,
                                                &found));
    if (found == 0) check_lt(CUBLAS_STATUS_NOT_SUPPORTED);
  }

  Owned<cublasLtMatmulDesc_t> descriptor;
  Owned<cublasLtMatrixLayout_t> left;
  Owned<cublasLtMatrixLayout_t> right;
  Owned<cublasLtMatrixLayout_t> result;
  cublasLtMatmulHeuristicResult_t choice{};
};

CublasMatmul::CublasMatmul(cudaStream_t stream, std::span<std::byte> workspace)
    : stream_(stream), workspace_(workspace) {
  cublasLtHandle_t handle = nullptr;
  check_lt(LT(cublasLtCreate)(&handle));
  library_ = std::make_unique<Library>(Library{{handle, LT(cublasLtDestroy)}, make_preference(workspace.size())});
}

CublasMatmul::~CublasMatmul() = default;

void CublasMatmul::matmul(const MatmulOperand& left, const MatmulOperand& right, float scale, const Tensor& result,
                          Write write) {
  check_matmul_shapes(left, right, result);
  const Shape shape{result.rows,
                    result.columns,
                    left.columns(),
                    left.matrix.stride,
                    right.matrix.stride,
                    result.stride,
                    left.transposed,
                    right.transposed,
                    static_cast<int>(left.matrix.type),
                    static_cast<int>(result.type)};
  std::unique_ptr<Recipe>& recipe = recipes_[shape];
  if (!recipe) recipe = std::make_unique<Recipe>(*library_, left, right, result);
  // The two factors have the type of the sums.
  const auto bits_of = [&](float value) {
    return result.type == DType::i32 ? static_cast<int32_t>(value) : std::bit_cast<int32_t>(value);
  };
  const int32_t factor = bits_of(scale);
  const int32_t kept = bits_of(write == Write::add ? 1 : 0);
  check_lt(LT(cublasLtMatmul)(library_->handle.get(), recipe->descriptor.get(), &factor, right.matrix.data,
                              recipe->right.get(), left.matrix.data, recipe->left.get(), &kept, result.data,
                              recipe->result.get(), result.data, recipe->result.get(), &recipe->choice.algo,
                              workspace_.data(), workspace_.size(), stream_));
}

}  // namespace pptrain::cuda
