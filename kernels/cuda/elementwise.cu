#include "cuda_backend.hpp"
#include "vectors.cuh"

namespace pptrain::cuda {
namespace {

PPTRAIN_DEVICE Vector sigmoid_of(const Vector& x) {
  return make_vector([&](int i) { return ptx::reciprocal(1 + exponential(-x[i])); });
}

__global__ void sigmoid_gate_kernel(Cells cells, Rows<const Half> gates, Rows<const Half> values, Rows<Half> output) {
  const auto [row, column, exists] = cells.mine();
  if (exists) store(output[row] + column, sigmoid_of(load(gates[row] + column)) * load(values[row] + column));
}

__global__ void sigmoid_gate_backward_kernel(Cells cells, Rows<const Half> gates, Rows<const Half> values,
                                             Rows<const Half> incoming, Rows<Half> gradient,
                                             Rows<Half> gates_gradient) {
  const auto [row, column, exists] = cells.mine();
  if (!exists) return;
  const Vector sigmoid = sigmoid_of(load(gates[row] + column));
  const Vector passed = load(incoming[row] + column) * sigmoid;
  store(gradient[row] + column, passed);
  store(gates_gradient[row] + column, passed * load(values[row] + column) * (sigmoid - 1) * -1.0F);
}

__global__ void drop_kernel(Cells cells, Rows<const Half> input, DropoutMask mask, Rows<const uint32_t> token_keys,
                            Rows<Half> output) {
  const auto [row, column, exists] = cells.mine();
  if (exists)
    store(output[row] + column, where_kept(load(input[row] + column), kept_bits(mask, token_keys[0][row], column)));
}

__global__ void scale_kernel(Cells cells, Rows<const Half> input, float scale, Rows<Half> output) {
  const auto [row, column, exists] = cells.mine();
  if (exists) store(output[row] + column, load(input[row] + column) * scale);
}

}  // namespace

void CudaBackend::upload_scaled(const void* source, DType source_type, float scale, const Tensor& destination) {
  // Only values of the same size can be converted in place.
  if (size_of(source_type) != size_of(destination.type))
    return Backend::upload_scaled(source, source_type, scale, destination);
  const Tensor stored = destination.reshaped(destination.rows, destination.columns, source_type);
  upload(source, stored);
  if (source_type == destination.type && scale == 1) return;
  const Cells cells(destination);
  launch(scale_kernel, cells.shape("scaling", stream()), cells, stored, scale, destination);
}

void CudaBackend::sigmoid_gate(const Tensor& gates, const Tensor& values, const Tensor& output) {
  const Cells cells(values);
  launch(sigmoid_gate_kernel, cells.shape("gating by a sigmoid", stream()), cells, gates, values, output);
}

void CudaBackend::sigmoid_gate_backward(const Tensor& gates, const Tensor& values, const Tensor& gradient,
                                        const Tensor& gates_gradient) {
  const Cells cells(values);
  launch(sigmoid_gate_backward_kernel, cells.shape("gating by a sigmoid backward", stream()), cells, gates, values,
         gradient, gradient, gates_gradient);
}

void CudaBackend::drop(const Tensor& input, const DropoutMask& mask, const DropoutContext& context) {
  const Cells cells(input);
  launch(drop_kernel, cells.shape("dropping", stream()), cells, input, mask, context.token_keys, context.scratch);
}

}  // namespace pptrain::cuda
