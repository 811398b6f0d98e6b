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
  BaseRows(WeightSource& weights, const TensorSpec& weight) : inputs_(weight.columns), rounding_(weight.format) {
    const std::optional<PackedWeight> packed = weights.packed(weight);
    stored_ = packed ? packed->codes : weights.matrix(weight.name, weight.rows, weight.columns);
    if (packed) scales_ = packed->scales;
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
    std::vector<std::byte> codes(rows.count() / weights_per_element(rounding_));
    std::vector<float> scales(rows.count() / block_size);
    const FrozenMatrix rounded{rounding_, tensor_over(codes, DType::u8, inputs_ / weights_per_element(rounding_)),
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
  Tensor no_change = rows;  // a row of zeros with stride 0, since `rows` include the LoRA delta already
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

MatrixMerger::MatrixMerger(WeightSource& weights, const AdapterReader& adapter)
    : weights_(weights), adapter_(adapter), backend_(make_cpu_backend(1)) {}

void MatrixMerger::write(const TensorSpec& weight, DType type, File& file) {
  const AdapterSpec& lora = adapter_.spec();
  std::map<LoraPart, std::vector<float>> parts;
  for (const AdapterTensor& tensor : adapter_tensors_of(weight, lora)) parts[tensor.part] = adapter_.read(tensor);

  const BaseRows base(weights_, weight);
  if (parts.empty() && base.is_as_stored()) return write_as(file, base.stored(), type);
  const auto part = [&](LoraPart which, int64_t columns) { return tensor_over(parts.at(which), DType::f32, columns); };
  write_in_slices(file, weight.rows, weight.columns, [&](Slice& slice) {
    const Tensor rows = base.read(*backend_, slice);
    if (!parts.empty()) {
      backend_->matmul(part(LoraPart::b, lora.rank).row_range(slice.first, slice.rows),
                       part(LoraPart::a, weight.columns), lora.scale(), rows, Write::add);
    }
    if (parts.contains(LoraPart::magnitudes))
      apply_magnitudes(*backend_, rows, part(LoraPart::magnitudes, weight.rows).column_range(slice.first, slice.rows));
    slice.store_values_as(type);
  });
}

}  // namespace pptrain
