#pragma once

#include "cuda_backend.hpp"
#include "pptrain/backend/decoding.hpp"

namespace pptrain::cuda {

class CudaDecoding final : public DecodingOperations {
 public:
  explicit CudaDecoding(const CudaBackend& backend) : backend_(backend) {}

  bool reads_directly(const FrozenMatrix& matrix, int64_t rows) const override {
    return matrix.quantization == Quantization::nf4 && rows <= 128;
  }
  void matmul(const Tensor& input, const FrozenMatrix& matrix, const Tensor& result) override;
  void store(const Tensor& values, const DecodedRows& rows, const SequenceCache& cache) override;
  void attend(const Attention& attention, const DecodedRows& rows, const SequenceCache& cache) override;
  void draw(const Draw& draw) override;

 private:
  const CudaBackend& backend_;
};

}  // namespace pptrain::cuda
