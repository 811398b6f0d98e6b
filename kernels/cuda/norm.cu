// The norms that are not folded into a matmul. A block takes a row and reads it several times; after the first it comes
// from the cache.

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
        columns_(static_cast<int>(norm.weight.columns)) {}

  PPTRAIN_DEVICE int columns() const { return columns_; }
  PPTRAIN_DEVICE Vector weight(int column) const { return load(weight_[0] + column); }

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
  int columns_;
};

class RowAbsmax {
 public:
  RowAbsmax(const MatmulInput& input)
      : absmax_(input.absmax), columns_(static_cast<int>(input.values.columns)), size_(hadamard_size(columns_)) {}

  /// The whole block calls it. Each thread reads only the columns of `for_my_columns`, so it may just have written
  /// them.
  PPTRAIN_DEVICE void measure(Place<Half> row) const {
    if (!absmax_.data) return;
    const Hadamard hadamard(size_, row.is_f16);
    float own = 0;
    for (int first = warp() * largest_hadamard; first < columns_; first += blockDim.x * vector_size) {
      const int column = first + lane() * vector_size;
      const uint4 stored = column < columns_ ? load_bits(&row[column]) : uint4{};
      own = hadamard.absmax({stored.x, stored.y, stored.z, stored.w}, own);
    }
    const uint32_t bits = reduce_block(__float_as_uint(own), Max());
    if (threadIdx.x == 0) absmax_[0][blockIdx.x] = __uint_as_float(bits);
  }

 private:
  Rows<float> absmax_;
  int columns_;
  int size_;
};

__global__ void normalize_kernel(Rows<const Half> input, RowNorm norm, Rows<Half> output, RowAbsmax absmax) {
  const auto values = [&](int column) { return load(input[blockIdx.x] + column); };
  const Place<Half> result = output[blockIdx.x];
  const float centre = norm.centre_of(values);
  const auto centred = [&](int column) { return values(column) - centre; };
  const float inverse = norm.inverse_rms(centred);
  for_my_columns(norm.columns(),
                 [&](int column) { store(result + column, centred(column) * inverse * norm.weight(column)); });
  absmax.measure(result);
}

__global__ void normalize_backward_kernel(Rows<const Half> input, RowNorm norm, Rows<const Half> output_gradient,
                                          Rows<const Half> addend, Rows<Half> input_gradient, RowAbsmax absmax) {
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
  absmax.measure(input_gradient[blockIdx.x]);
}

}  // namespace

void CudaBackend::normalize(const Tensor& input, const Norm& norm, const MatmulInput& output) {
  launch(normalize_kernel, row_blocks("normalizing", stream(), input), input, norm, output.values, output);
}

void CudaBackend::normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                                     const MatmulInput& input_gradient, Write write) {
  launch(normalize_backward_kernel, row_blocks("normalizing backward", stream(), input), input, norm, output_gradient,
         write == Write::add ? input_gradient.values : Tensor{}, input_gradient.values, input_gradient);
}

}  // namespace pptrain::cuda
