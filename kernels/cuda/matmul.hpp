#pragma once

#include <map>

#include "pptrain/kernels/cuda_handles.hpp"

namespace pptrain::cuda {

/// GEMMs in cuBLASLt. Each shape's algorithm is chosen once, by the library's heuristic and not by a timing.
class CublasMatmul {
 public:
  CublasMatmul(cudaStream_t stream, std::span<std::byte> workspace);
  ~CublasMatmul();

  void matmul(const MatmulOperand& left, const MatmulOperand& right, float scale, const Tensor& result, Write write);

 private:
  struct Library;
  struct Recipe;
  using Shape = std::array<int64_t, 10>;

  cudaStream_t stream_;
  std::span<std::byte> workspace_;
  std::unique_ptr<Library> library_;
  std::map<Shape, std::unique_ptr<Recipe>> recipes_;
};

}  // namespace pptrain::cuda
