// A block takes a row and reads it twice; the second time it comes from the cache.

#include "cuda_backend.hpp"
#include "reductions.cuh"

namespace pptrain::cuda {
namespace {

PPTRAIN_DEVICE float inverse_rms(float own_squares, int columns, float epsilon) {
  return rsqrtf(reduce_block(own_squares, Sum()) / static_cast<float>(columns) + epsilon);
}

PPTRAIN_DEVICE void write_normalized(const Bf16* input, float own_squares, const float* weight, float epsilon,
                                     int columns, Bf16* output) {
  const float inverse = inverse_rms(own_squares, columns, epsilon);
  for_my_columns(columns,
                 [&](int column) { store(output + column, load(input + column) * inverse * load(weight + column)); });
}

__global__ void normalize_kernel(Rows<const Bf16> input, const float* weight, float epsilon, int columns,
                                 Rows<Bf16> output) {
  float squares = 0;
  for_my_columns(columns, [&](int column) {
    const Vector values = load(input[blockIdx.x] + column);
    squares += dot(values, values);
  });
  write_normalized(input[blockIdx.x], squares, weight, epsilon, columns, output[blockIdx.x]);
}

__global__ void add_normalize_kernel(Rows<const Bf16> residual, Rows<const Bf16> branch, Rows<Bf16> sum,
                                     const float* weight, float epsilon, int columns, Rows<Bf16> output) {
  float squares = 0;
  for_my_columns(columns, [&](int column) {
    // The norm is of the rounded sum, which is all that the backward pass will see.
    const uint4 rounded = pack(load(residual[blockIdx.x] + column) + load(branch[blockIdx.x] + column));
    store_bits(sum[blockIdx.x] + column, rounded);
    squares += dot(unpack(rounded), unpack(rounded));
  });
  write_normalized(sum[blockIdx.x], squares, weight, epsilon, columns, output[blockIdx.x]);
}

__global__ void normalize_backward_kernel(Rows<const Bf16> input, const float* weight, float epsilon, int columns,
                                          Rows<const Bf16> output_gradient, Rows<Bf16> input_gradient) {
  const auto weighted = [&](int column) { return load(output_gradient[blockIdx.x] + column) * load(weight + column); };
  float squares = 0;
  float overlap = 0;
  for_my_columns(columns, [&](int column) {
    const Vector values = load(input[blockIdx.x] + column);
    squares += dot(values, values);
    overlap += dot(values, weighted(column));
  });
  const float inverse = inverse_rms(squares, columns, epsilon);
  const float along_input = reduce_block(overlap, Sum()) / static_cast<float>(columns) * inverse * inverse;
  for_my_columns(columns, [&](int column) {
    Bf16* gradient = input_gradient[blockIdx.x] + column;
    store(gradient, load(gradient) + (weighted(column) + load(input[blockIdx.x] + column) * -along_input) * inverse);
  });
}

}  // namespace

void CudaBackend::normalize(const Tensor& input, const RmsNorm& norm, const Operand& output) {
  launch(normalize_kernel, row_blocks("normalizing", stream(), input), input, norm.weight.row<float>(), norm.epsilon,
         input.columns, output.values);
}

void CudaBackend::add_normalize(const Tensor& residual, const Pending& branch, const Tensor& sum, const RmsNorm& norm,
                                const Operand& output) {
  launch(add_normalize_kernel, row_blocks("adding and normalizing", stream(), sum), residual, branch.sum, sum,
         norm.weight.row<float>(), norm.epsilon, sum.columns, output.values);
}

void CudaBackend::normalize_backward(const Tensor& input, const RmsNorm& norm, const Pending& output_gradient,
                                     const Operand& input_gradient) {
  launch(normalize_backward_kernel, row_blocks("normalizing backward", stream(), input), input,
         norm.weight.row<float>(), norm.epsilon, input.columns, output_gradient.sum, input_gradient.values);
}

}  // namespace pptrain::cuda
