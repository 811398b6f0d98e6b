// A block takes a row and reads it several times; after the first it comes from the cache.

#include "cuda_backend.hpp"
#include "hadamard.cuh"

namespace pptrain::cuda {
namespace {

class RowNorm {
 public:
  RowNorm(const Norm& norm)
      : weight_(norm.weight),
        epsilon_(norm.epsilon),
        centered_(norm.centered),
        period_(norm.period),
        weight_rows_(static_cast<unsigned>(norm.weight.rows)),
        columns_(static_cast<int>(norm.weight.columns)) {}

  PPTRAIN_DEVICE int columns() const { return columns_; }
  PPTRAIN_DEVICE bool passes_unchanged() const { return blockIdx.x % period_ >= weight_rows_; }
  PPTRAIN_DEVICE Vector weight(int column) const { return load(weight_[blockIdx.x % period_] + column); }

  /// Of `terms(column)` over the block's row.
  template <class Terms>
  PPTRAIN_DEVICE float mean_of(const Terms& terms) const {
    float sum = 0;
    for_my_columns(columns_, [&](int column) { sum += sum_of(terms(column)); });
    return reduce_block(sum, Sum()) / static_cast<float>(columns_);
  }
  template <class Terms>
  PPTRAIN_DEVICE float centre_of(const Terms& terms) const {
    return centered_ ? mean_of(terms) : 0;
  }
  template <class Terms>
  PPTRAIN_DEVICE float inverse_rms(const Terms& terms) const {
    return rsqrtf(mean_of([&](int column) { return terms(column) * terms(column); }) + epsilon_);
  }

 private:
  Rows<const float> weight_;
  float epsilon_;
  bool centered_;
  unsigned period_;
  unsigned weight_rows_;
  int columns_;
};

__global__ void normalize_kernel(Rows<const Half> input, RowNorm norm, Rows<Half> output, QuantizedRows quantized) {
  const auto values = [&](int column) { return load(input[blockIdx.x] + column); };
  const Place<Half> result = output[blockIdx.x];
  if (norm.passes_unchanged())
    return for_my_columns(norm.columns(), [&](int column) { store(result + column, values(column)); });
  const float centre = norm.centre_of(values);
  const auto centred = [&](int column) { return values(column) - centre; };
  const float inverse = norm.inverse_rms(centred);
  for_my_columns(norm.columns(),
                 [&](int column) { store(result + column, centred(column) * inverse * norm.weight(column)); });
  quantized.quantize_input(result);
}

__global__ void normalize_backward_kernel(Rows<const Half> input, RowNorm norm, Rows<const Half> output_gradient,
                                          Rows<const Half> addend, Rows<Half> input_gradient, QuantizedRows quantized) {
  if (norm.passes_unchanged()) return;
  const auto values = [&](int column) { return load(input[blockIdx.x] + column); };
  const auto weighted = [&](int column) { return load(output_gradient[blockIdx.x] + column) * norm.weight(column); };
  const float centre = norm.centre_of(values);
  const auto centred = [&](int column) { return values(column) - centre; };
  const float inverse = norm.inverse_rms(centred);
  const float along_ones = norm.centre_of(weighted);
  const float along_input =
      norm.mean_of([&](int column) { return centred(column) * weighted(column); }) * inverse * inverse;
  for_my_columns(norm.columns(), [&](int column) {
    const Vector gradient = (weighted(column) - along_ones + centred(column) * -along_input) * inverse;
    store(input_gradient[blockIdx.x] + column, addend.data ? load(addend[blockIdx.x] + column) + gradient : gradient);
  });
  quantized.quantize_input(input_gradient[blockIdx.x]);
}

__global__ void quantize_input_kernel(Rows<const Half> values, QuantizedRows quantized) {
  quantized.quantize_input(values[blockIdx.x]);
}

}  // namespace

void CudaBackend::quantize_input(const QuantizedInput& quantized) {
  if (quantized.codes.empty()) return;
  launch(quantize_input_kernel, row_blocks("quantizing an input", stream(), quantized.values), quantized.values,
         quantized);
}

void CudaBackend::normalize(const Tensor& input, const Norm& norm, const QuantizedInput& output) {
  launch(normalize_kernel, row_blocks("normalizing", stream(), input), input, norm, output.values, output);
}

void CudaBackend::normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                                     const QuantizedInput& input_gradient, Write write) {
  launch(normalize_backward_kernel, row_blocks("normalizing backward", stream(), input), input, norm, output_gradient,
         write == Write::add ? input_gradient.values : Tensor{}, input_gradient.values, input_gradient);
}

}  // namespace pptrain::cuda
