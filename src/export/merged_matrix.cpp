#include "merged_matrix.hpp"

#include "pptrain/kernels/cpu.hpp"
#include "slices.hpp"

namespace pptrain {
namespace {

template <class T>
Tensor tensor_over(std::vector<T>& values, DType type, int64_t columns) {
  const auto bytes = std::as_writable_bytes(std::span(values));
  return {bytes.data(), type, std::ssize(bytes) / size_of(type) / columns, columns, columns};
}

/// One stored weight, as the adapter is added to it.
class BaseRows {
 public:
  BaseRows(WeightSource& weights, const std::string& name, const Projection& projection, Quantization rounding)
      : inputs_(projection.inputs), rounding_(rounding) {
    const bool packed = weights.has(tensor_names::scales_of(name));
    stored_ = weights.matrix(name, projection.outputs, inputs_ / (packed ? 2 : 1));
    if (packed) scales_ = weights.matrix(tensor_names::scales_of(name), projection.outputs, inputs_ / block_size);
  }

  const StoredMatrix& stored() const { return stored_; }
  bool is_as_stored() const { return !scales_ && rounding_ == Quantization::none; }

  /// Returns a view of the slice's values.
  Tensor read(Backend& backend, Slice& slice) const {
    slice.values.resize(slice.rows * inputs_);
    const Tensor rows = tensor_over(slice.values, DType::f32, inputs_);
    if (scales_) {
      slice.read_bytes(stored_);
      std::vector<std::byte> scales = scales_->read_rows(slice.first, slice.rows);
      backend.dequantize({Quantization::nf4, tensor_over(slice.bytes, DType::u8, stored_.columns),
                          tensor_over(scales, DType::f32, scales_->columns)},
                         rows);
      return rows;
    }
    slice.read_values(stored_);
    if (rounding_ != Quantization::none) round(backend, rows);
    return rows;
  }

 private:
  void round(Backend& backend, const Tensor& rows) const {
    std::vector<std::byte> codes(rows.count() / weights_per_byte(rounding_));
    std::vector<float> scales(rows.count() / block_size);
    const FrozenMatrix rounded{rounding_, tensor_over(codes, DType::u8, inputs_ / weights_per_byte(rounding_)),
                               tensor_over(scales, DType::f32, inputs_ / block_size)};
    backend.quantize(rows, rounded);
    backend.dequantize(rounded, rows);
  }

  int64_t inputs_;
  Quantization rounding_;
  StoredMatrix stored_;
  std::optional<StoredMatrix> scales_;
};

/// DoRA gives each row its trained length.
void apply_magnitudes(Backend& backend, const Tensor& rows, const Tensor& magnitudes) {
  std::vector<float> zeros(rows.columns);
  Tensor no_change = rows;  // they hold the adapter already
  no_change.data = tensor_over(zeros, DType::f32, rows.columns).data;
  no_change.stride = 0;
  std::vector<float> inverse_norms(rows.rows);
  std::vector<float> gains(rows.rows);
  backend.find_gains(
      rows, no_change,
      {magnitudes, tensor_over(inverse_norms, DType::f32, rows.rows), tensor_over(gains, DType::f32, rows.rows)});
  for (int64_t row = 0; row < rows.rows; ++row) {
    for (float& value : std::span(rows.row<float>(row), rows.columns)) value *= gains[row];
  }
}

}  // namespace

MatrixMerger::MatrixMerger(const ModelSpec& spec, WeightSource& weights, const AdapterReader& adapter,
                           Quantization rounding)
    : spec_(spec), weights_(weights), adapter_(adapter), rounding_(rounding), backend_(make_cpu_backend(1)) {}

void MatrixMerger::write(int layer, size_t index, DType type, File& file) {
  const Projection projection = spec_.projections()[index];
  const AdapterSpec& lora = adapter_.spec();
  std::map<LoraFactor, std::vector<float>> factors;
  for (const AdapterTensor& tensor : adapter_tensors_of(spec_, lora, layer, index))
    factors[tensor.factor] = adapter_.read(tensor);

  const BaseRows base(weights_, projection.path(layer) + ".weight", projection, rounding_);
  if (factors.empty() && base.is_as_stored()) return write_as(file, base.stored(), type);
  const auto factor = [&](LoraFactor which, int64_t columns) {
    return tensor_over(factors.at(which), DType::f32, columns);
  };
  write_in_slices(file, projection.outputs, projection.inputs, [&](Slice& slice) {
    const Tensor rows = base.read(*backend_, slice);
    if (!factors.empty()) {
      backend_->matmul(factor(LoraFactor::b, lora.rank).row_range(slice.first, slice.rows),
                       factor(LoraFactor::a, projection.inputs), lora.scale(), rows, Write::add);
    }
    if (factors.contains(LoraFactor::magnitudes)) {
      const Tensor magnitudes = factor(LoraFactor::magnitudes, projection.outputs);
      apply_magnitudes(*backend_, rows, magnitudes.column_range(slice.first, slice.rows));
    }
    slice.store_values_as(type);
  });
}

}  // namespace pptrain
