#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

// Few enough to stay in the cache for the operation that reads them, and enough for the LoRA matmuls to be efficient.
constexpr int64_t rows_at_once = 24;

void apply_mask(const DropoutMask& mask, uint32_t token_key, const float* from, float* to, int64_t count) {
  for (int64_t group = 0; group < count / DropoutMask::group; ++group) {
    const uint64_t drawn = mask.draw(token_key, group);
    for (int member = 0; member < DropoutMask::group; ++member)
      *to++ = *from++ * (mask.keeps(drawn, member) ? 1.0F : 0.0F);
  }
}

void apply_epilogue_to_rows(Backend& backend, const Epilogue& epilogue, int64_t first, int64_t count) {
  for (int64_t row = first; row < first + count; ++row) {
    Row values = row_of(epilogue.values, row);
    if (!epilogue.accumulators.empty()) {
      const Eigen::Map<const Eigen::ArrayXi> accumulators(epilogue.accumulators.row<int32_t>(row), values.size());
      values = accumulators.cast<float>() * row_of(epilogue.column_absmax, 0) *
               (epilogue.unit * epilogue.row_absmax.row<float>()[row]);
    }
    if (!epilogue.bias.empty()) values += row_of(epilogue.bias, 0);
  }
  for (const LoraDelta& delta : epilogue.deltas) {
    const int64_t width = delta.factor.rows;
    const Tensor result = epilogue.values.row_range(first, count).column_range(delta.first_column, width);
    const bool masked = delta.mask.probability > 0;
    const Tensor target =
        masked ? Tensor{reinterpret_cast<std::byte*>(floats(count * width)), DType::f32, count, width, width} : result;
    backend.matmul(delta.low.row_range(first, count), transpose(delta.factor), 1, target,
                   masked ? Write::replace : Write::add);
    for (int64_t row = 0; masked && row < count; ++row) {
      apply_mask(delta.mask, epilogue.dropout.token_keys.row<uint32_t>()[first + row], target.row<float>(row),
                 target.row<float>(row), width);
      row_of(result, row) += row_of(target, row);
    }
  }
}

}  // namespace

void CpuBackend::for_each_finished_row(const Epilogue& epilogue, const std::function<void(int64_t)>& body) {
  for_each_row(divide_up(epilogue.values.rows, rows_at_once), [&](int64_t block) {
    const int64_t first = block * rows_at_once;
    const int64_t count = std::min(rows_at_once, epilogue.values.rows - first);
    apply_epilogue_to_rows(*this, epilogue, first, count);
    for (int64_t row = first; row < first + count; ++row) body(row);
  });
}

void CpuBackend::apply_epilogue(const Epilogue& epilogue) {
  add_factor_gradients(epilogue.forward_input, epilogue);
  if (!epilogue.is_final()) for_each_finished_row(epilogue, [](int64_t) {});
}

void CpuBackend::drop(const Tensor& input, const DropoutMask& mask, const DropoutContext& context) {
  for_each_row(input.rows, [&](int64_t row) {
    apply_mask(mask, context.token_keys.row<uint32_t>()[row], input.row<float>(row), context.scratch.row<float>(row),
               input.columns);
  });
}

}  // namespace pptrain::cpu
