#pragma once

#include "cpu_backend.hpp"
#include "pptrain/backend/experts.hpp"

namespace pptrain::cpu {

class CpuExperts final : public ExpertOperations {
 public:
  explicit CpuExperts(CpuBackend& backend) : backend_(backend) {}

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
  CpuBackend& backend_;
};

}  // namespace pptrain::cpu
