#include "merged_matrix.hpp"

#include "pptrain/architecture/stored_views.hpp"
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
  BaseRows(ModelWeights& weights, const StoredPart& part)
      : inputs_(part.tensor->columns), rounding_(part.tensor->format) {
    const std::optional<PackedWeight> packed = weights.packed_part(part);
    stored_ = packed ? packed->codes : weights.values_of(part);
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
      backend.dequantize({rounding_, tensor_over(slice.bytes, DType::u8, stored_.columns),
                          tensor_over(scales, scales_->type, scales_->columns)},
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

/// The slice has whole matrices of [outputs, inputs].
void transpose_each(Slice& slice, DType type, int64_t outputs, int64_t inputs) {
  const auto read = [&](int64_t offset, std::span<std::byte> part) {
    std::copy_n(&slice.bytes[offset], part.size(), part.begin());
  };
  const StoredMatrix transposed = each_transposed({read, type, slice.rows, inputs}, slice.rows / outputs);
  slice.bytes = transposed.read_rows(0, transposed.rows);
}

}  // namespace

MatrixMerger::MatrixMerger(ModelWeights& weights, const AdapterReader& adapter)
    : weights_(weights), adapter_(adapter), backend_(make_cpu_backend(1)) {}

MatrixMerger::LoraValues& MatrixMerger::lora_of(const TensorSpec& weight) {
  std::erase_if(held_, [&](const auto& held) { return held.first->layer != weight.layer; });
  const auto [place, is_new] = held_.try_emplace(&weight);
  if (!is_new) return place->second;
  for (AdapterTensor& tensor : adapter_tensors_of(weight, adapter_.spec())) {
    std::vector<float> values = adapter_.read(tensor);
    tensor.order = {};
    place->second[tensor.part] = tensor.to_device_order(std::move(values));
  }
  return place->second;
}

void MatrixMerger::add_lora(const TensorSpec& weight, LoraValues& lora, int64_t first_row, const Tensor& rows) const {
  if (lora.empty()) return;
  const int64_t rank = adapter_.spec().rank;
  const auto part = [&](LoraPart which, int64_t columns) { return tensor_over(lora.at(which), DType::f32, columns); };
  for (int64_t done = 0; done < rows.rows;) {
    const int64_t expert = (first_row + done) / weight.outputs();
    const int64_t count = std::min(rows.rows - done, (expert + 1) * weight.outputs() - first_row - done);
    backend_->matmul(part(LoraPart::b, rank).row_range(first_row + done, count),
                     part(LoraPart::a, weight.columns).row_range(expert * rank, rank), adapter_.spec().scale(),
                     rows.row_range(done, count), Write::add);
    done += count;
  }
  if (lora.contains(LoraPart::magnitudes))
    apply_magnitudes(*backend_, rows, part(LoraPart::magnitudes, weight.rows).column_range(first_row, rows.rows));
}

void MatrixMerger::write(const StoredPart& part, DType type, File& file) {
  const TensorSpec& weight = *part.tensor;
  LoraValues& lora = lora_of(weight);
  const BaseRows base(weights_, part);
  if (lora.empty() && base.is_as_stored() && !part.is_transposed()) return write_as(file, base.stored(), type);
  // Only whole experts can be transposed.
  const int64_t together = part.is_transposed() ? weight.outputs() : 1;
  write_in_slices(file, part.rows / together, together * weight.columns, [&](Slice& slice) {
    slice.first *= together;
    slice.rows *= together;
    add_lora(weight, lora, part.first_row + slice.first, base.read(*backend_, slice));
    slice.store_values_as(type);
    if (part.is_transposed()) transpose_each(slice, type, together, weight.columns);
  });
}

}  // namespace pptrain
