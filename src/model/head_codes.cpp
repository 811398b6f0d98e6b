#include "pptrain/model/head_codes.hpp"

namespace pptrain {
namespace {

constexpr int64_t widest_slice = 16384;
constexpr int64_t mean_rows = 8;  // the narrowest matmul

}  // namespace

HeadCodes::HeadCodes(const Placement& place, const Tensor& weights, int64_t chunk_rows) {
  Arena& arena = place.arena;
  codes_ = {arena.take(Purpose::weights, DType::i8, weights.rows, weights.columns),
            arena.take(Purpose::weights, DType::i8, weights.columns, weights.rows)};
  absmax_ = {arena.take(Purpose::weights, DType::f32, 1, weights.rows),
             arena.take(Purpose::weights, DType::f32, 1, weights.columns)};
  block_scales_ = arena.take(Purpose::scratch, place.precision, weights.rows, weights.columns / block_size);
  input_codes_ = arena.take(Purpose::scratch, DType::i8, chunk_rows, std::max(weights.rows, weights.columns));
  input_absmax_ = arena.take(Purpose::scratch, DType::f32, 1, chunk_rows);
  accumulators_ = arena.take(Purpose::scratch, DType::i32, std::max(chunk_rows, mean_rows),
                             std::max(std::min(widest_slice, weights.rows), weights.columns));
}

Tensor HeadCodes::negated_mean_row(const Loader& loader, const Tensor& weights) const {
  const Tensor ones = codes_[1].reshaped(weights.rows, mean_rows, weights.type);
  upload_as(loader.backend, std::vector(ones.count(), 1.0F).data(), DType::f32, ones);
  const Tensor means = accumulators_.reshaped(mean_rows, weights.columns, DType::f32);
  loader.backend.matmul(transpose(ones), weights, -1 / static_cast<float>(loader.spec.vocabulary), means,
                        Write::replace);
  return means.top(1);
}

void HeadCodes::fill(const Loader& loader, const Tensor& weights) const {
  Backend& backend = loader.backend;
  // A cap does notice a shift of the logits.
  const Tensor shift = loader.spec.logit_cap > 0 ? Tensor{} : negated_mean_row(loader, weights);
  const int64_t step = loader.staging.count() / weights.columns / block_size * block_size;
  const auto for_each_slice = [&](const auto& use) {
    for (int64_t first = 0; first < weights.rows; first += step) use(first, std::min(step, weights.rows - first));
  };
  // The weights pass through the int8 storage format, in the memory of the forward codes.
  const FrozenMatrix stored{Quantization::int8, codes_[0].reshaped(weights.rows, weights.columns, DType::u8),
                            block_scales_, absmax_};
  for_each_slice([&](int64_t first, int64_t count) {
    const Tensor slice = loader.staging.reshaped(count, weights.columns);
    backend.copy(weights.row_range(first, count), slice);
    backend.apply_epilogue({.values = slice, .bias = shift});
    const int64_t tokens = std::clamp<int64_t>(loader.spec.vocabulary - first, 0, count);
    if (tokens < count) backend.zero(slice.row_range(tokens, count - tokens));  // shifted padding would be outliers
    backend.quantize(slice, stored.output_range(first, count));
  });
  backend.measure_int8_absmax(stored, Direction::backward);
  backend.requantize_to_int8(stored, Direction::backward, codes_[1]);
  backend.measure_int8_absmax(stored, Direction::forward);
  for_each_slice([&](int64_t first, int64_t count) {
    const Tensor slice = loader.staging.reshaped(count, weights.columns, DType::i8);
    backend.requantize_to_int8(stored.output_range(first, count), Direction::forward, slice);
    backend.copy(slice, codes_[0].row_range(first, count));
  });
}

void HeadCodes::matmul(Backend& backend, Direction direction, const Tensor& input, float scale,
                       const Tensor& result) const {
  const QuantizedInput quantized{input, input_codes_.reshaped(input.rows, input.columns),
                                 input_absmax_.column_range(0, input.rows)};
  backend.quantize_input(quantized);
  const auto side = static_cast<size_t>(direction);
  for (int64_t first = 0; first < result.columns; first += slice_columns()) {
    const int64_t count = std::min(slice_columns(), result.columns - first);
    const Tensor accumulators = accumulators_.reshaped(input.rows, count);
    backend.matmul(quantized.codes, transpose(codes_[side].row_range(first, count)), 1, accumulators, Write::replace);
    backend.apply_epilogue({result.column_range(first, count), accumulators, quantized.absmax,
                            absmax_[side].column_range(first, count),
                            scale * int8_unit(backend.kind(), input.columns)});
  }
}

}  // namespace pptrain
