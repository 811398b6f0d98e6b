#include "merged_matrix.hpp"

#include "pptrain/kernels/cpu.hpp"

namespace pptrain {
namespace {

constexpr int64_t slice_values = 2 * mebibyte;

template <class T>
Tensor tensor_over(std::vector<T>& values, DType type, int64_t columns) {
  const auto bytes = std::as_writable_bytes(std::span(values));
  return {bytes.data(), type, std::ssize(bytes) / size_of(type) / columns, columns, columns};
}

/// Reads rows of one stored weight into f32.
class BaseRows {
 public:
  BaseRows(WeightSource& weights, const std::string& name, const Projection& projection) {
    const bool packed = weights.has(tensor_names::scales_of(name));
    stored_ = weights.matrix(name, projection.outputs, projection.inputs / (packed ? 2 : 1));
    if (packed)
      scales_ = weights.matrix(tensor_names::scales_of(name), projection.outputs, projection.inputs / block_size);
  }

  void read(Backend& backend, int64_t first, Quantization rounding, const Tensor& rows) const {
    std::vector<std::byte> bytes = stored_.read_rows(first, rows.rows);
    if (scales_) {
      std::vector<std::byte> scales = scales_->read_rows(first, rows.rows);
      return backend.expand({Quantization::nf4, tensor_over(bytes, DType::u8, stored_.columns),
                             tensor_over(scales, DType::f32, scales_->columns)},
                            rows);
    }
    convert(bytes.data(), stored_.type, rows.data, DType::f32, rows.count());
    if (rounding == Quantization::none) return;
    std::vector<std::byte> codes(rows.count() / weights_per_byte(rounding));
    std::vector<float> scales(rows.count() / block_size);
    const FrozenMatrix rounded{rounding, tensor_over(codes, DType::u8, rows.columns / weights_per_byte(rounding)),
                               tensor_over(scales, DType::f32, rows.columns / block_size)};
    backend.quantize(rows, rounded);
    backend.expand(rounded, rows);
  }

 private:
  StoredMatrix stored_;
  std::optional<StoredMatrix> scales_;
};

void set_lengths(const Tensor& rows, std::span<const float> magnitudes) {
  for (int64_t row = 0; row < rows.rows; ++row) {
    const std::span values(rows.row<float>(row), rows.columns);
    double squares = 0;
    for (const double value : values) squares += value * value;
    const auto gain = static_cast<float>(squares > 0 ? magnitudes[row] / std::sqrt(squares) : 0);
    for (float& value : values) value *= gain;
  }
}

}  // namespace

MatrixMerger::MatrixMerger(const ModelSpec& spec, WeightSource& weights, const AdapterReader& adapter,
                           Quantization rounding)
    : spec_(spec), weights_(weights), adapter_(adapter), rounding_(rounding), backend_(make_cpu_backend(1)) {}

void MatrixMerger::merge(int layer, size_t index, const std::function<void(std::span<const float>)>& take) {
  const Projection projection = spec_.projections()[index];
  const AdapterSpec& lora = adapter_.spec();
  std::map<LoraFactor, std::vector<float>> factors;
  for (const AdapterTensor& tensor : adapter_tensors_of(spec_, lora, layer, index))
    factors[tensor.factor] = adapter_.read(tensor);

  const BaseRows base(weights_, projection.path(layer) + ".weight", projection);
  const int64_t step = std::max<int64_t>(1, slice_values / projection.inputs);
  std::vector<float> values;
  for (int64_t first = 0; first < projection.outputs; first += step) {
    values.resize(std::min(step, projection.outputs - first) * projection.inputs);
    const Tensor rows = tensor_over(values, DType::f32, projection.inputs);
    base.read(*backend_, first, rounding_, rows);
    if (!factors.empty()) {
      backend_->multiply(tensor_over(factors[LoraFactor::b], DType::f32, lora.rank).row_range(first, rows.rows),
                         tensor_over(factors[LoraFactor::a], DType::f32, projection.inputs), lora.scale(), rows,
                         Write::add);
    }
    if (factors.contains(LoraFactor::magnitudes))
      set_lengths(rows, std::span(factors[LoraFactor::magnitudes]).subspan(first));
    take(values);
  }
}

}  // namespace pptrain
