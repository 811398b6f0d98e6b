#pragma once

#include "cuda_backend.hpp"
#include "pptrain/backend/experts.hpp"

namespace pptrain::cuda {

class CudaExperts final : public ExpertOperations {
 public:
  explicit CudaExperts(CudaBackend& backend) : backend_(backend) {}

  void route(const Router& router, const Tensor& logits, Choices choices, const Routing& routing) override;
  void route_backward(const Router& router, const Tensor& logits, const Routing& routing,
                      const WeightGradients& gradients, const Tensor& logit_gradients) override;
  void quantize(const ExpertInput& input) override;
  void measure_int8_absmax(const ExpertMatrices& weights, Direction direction) override;
  void matmul(const Routing& routing, const ExpertInput& input, const ExpertMatrices& weights, Direction direction,
              const ExpertDelta& delta, const Tensor& scratch, const Tensor& result) override;
  void project(const Routing& routing, const ExpertInput& input, const Tensor& factor, float scale,
               const Tensor& low) override;
  void add_factor_gradient(const Routing& routing, const ExpertInput& input, const Tensor& low,
                           const Tensor& gradient) override;
  void gate(const Routing& routing, const ExpertGate& gate, const Tensor& gate_up, const ExpertInput& output) override;
  void gate_backward(const Routing& routing, const ExpertGate& gate, const Tensor& output_gradient,
                     const ExpertInput& gate_up, const Tensor& weight_gradients) override;
  void combine(const Routing& routing, const Summands& summands, const Tensor& sum) override;
  void shared_gate_backward(const GatedResult& shared, const Tensor& sum_gradient,
                            const Tensor& logit_gradients) override;

 private:
  CudaBackend& backend_;
};

/// A grouped GEMM, or the part of one that some neighbouring experts have.
struct GroupedMatmul {
  const Routing& routing;
  const ExpertInput& input;
  int64_t first_expert;
  ExpertMatrices weights;  ///< of those experts
  Direction direction;
  const ExpertDelta& delta;
  const Tensor& result;
};

/// From NF4 or MXFP4, which it decodes as it goes.
void multiply_4_bit(const CudaBackend& backend, const GroupedMatmul& matmul);
/// From the weights' values in bf16, which are shaped like the stack.
void multiply_bf16(const CudaBackend& backend, const GroupedMatmul& matmul, const Tensor& values);
/// From the codes that requantize_stack has made.
void multiply_int8(const CudaBackend& backend, const GroupedMatmul& matmul, const Tensor& codes);

}  // namespace pptrain::cuda
