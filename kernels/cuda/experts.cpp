#include "experts.hpp"

#include "pptrain/backend/profile.hpp"
#include "requantize.hpp"

namespace pptrain::cuda {
namespace {

/// It takes as many experts at a time as have room in `scratch`.
void multiply_through_scratch(CudaBackend& backend, const GroupedMatmul& whole, const Tensor& scratch) {
  const ExpertMatrices& all = whole.weights;
  const DType type = whole.input.codes.empty() ? whole.result.type : DType::i8;
  const int64_t room = scratch.bytes() / size_of(type) / (all.outputs() * all.inputs());
  expect(room > 0, "scratch for one expert's weights");
  const int64_t at_once = even_share(all.experts, room, 1);
  for (GroupedMatmul part = whole; part.first_expert < all.experts; part.first_expert += at_once) {
    part.weights = all.range(part.first_expert, std::min(at_once, all.experts - part.first_expert));
    const auto& [stack, experts] = part.weights;
    if (type == DType::i8) {
      const Tensor codes = scratch.reshaped(experts * all.width(whole.direction), all.depth(whole.direction), type);
      {
        const ProfileScope scope(backend, labels::dequantize);
        requantize_stack(backend, stack, experts, whole.direction, codes);
      }
      multiply_int8(backend, part, codes);
    } else {
      const Tensor values = scratch.reshaped(stack.outputs(), stack.inputs(), type);
      ProfileScope(backend, labels::dequantize)->dequantize(stack, values);
      multiply_bf16(backend, part, values);
    }
  }
}

}  // namespace

std::unique_ptr<ExpertOperations> CudaBackend::experts() { return std::make_unique<CudaExperts>(*this); }

void CudaExperts::measure_int8_absmax(const ExpertMatrices& weights, Direction direction) {
  measure_stack_absmax(backend_, weights.stack, weights.experts, direction);
}

void CudaExperts::matmul(const Routing& routing, const ExpertInput& input, const ExpertMatrices& weights,
                         Direction direction, const ExpertDelta& delta, const Tensor& scratch, const Tensor& result) {
  expect(result.type == DType::bf16 && weights.inputs() % block_size == 0 && weights.outputs() % block_size == 0,
         "experts of whole blocks, in bf16");
  const ProfileScope scope(backend_, input.codes.empty() ? labels::expert_matmul : labels::expert_int8_matmul);
  const GroupedMatmul whole{routing, input, 0, weights, direction, delta, result};
  if (!input.codes.empty()) return multiply_through_scratch(backend_, whole, scratch);
  switch (weights.stack.quantization) {
    case Quantization::nf4:
    case Quantization::mxfp4:
      return multiply_4_bit(backend_, whole);
    case Quantization::int8:
      return multiply_through_scratch(backend_, whole, scratch);
    case Quantization::none:
      return multiply_bf16(backend_, whole, weights.stack.values);
  }
}

}  // namespace pptrain::cuda
