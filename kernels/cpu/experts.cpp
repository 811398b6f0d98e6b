// Grouped GEMMs, as a matmul for each expert.

#include "experts.hpp"

#include <cstring>

#include "decoding.hpp"
#include "pptrain/backend/profile.hpp"
#include "rows.hpp"
#include "scratch_matrix.hpp"

namespace pptrain::cpu {
namespace {

/// Some rows of one expert. Their number is bounded, and with it the buffers here.
struct ExpertRun {
  int64_t first;
  int64_t count;

  Tensor in(const Tensor& rows) const { return rows.row_range(first, count); }
};

std::vector<ExpertRun> runs_of(const Routing& routing, int64_t expert) {
  constexpr int64_t longest = 256;
  const int32_t* first_rows = routing.first_rows.row<int32_t>();
  std::vector<ExpertRun> runs;
  for (int64_t first = first_rows[expert]; first < first_rows[expert + 1]; first += longest)
    runs.push_back({first, std::min(longest, first_rows[expert + 1] - first)});
  return runs;
}

Tensor part_of_expert(const Routing& routing, const Tensor& factor, int64_t expert) {
  const int64_t rows = factor.rows / routing.experts();
  return factor.row_range(expert * rows, rows);
}

/// Brings a run's rows of an input together.
class RunReader {
 public:
  RunReader(const Routing& routing, RowPer row_per)
      : tokens_(row_per == RowPer::token ? routing.row_tokens.row<int32_t>() : nullptr) {}

  int64_t source_of(int64_t row) const { return tokens_ ? tokens_[row] : row; }
  /// Valid until the next call.
  Tensor read(const Tensor& all, const ExpertRun& run) {
    if (!tokens_) return run.in(all);
    // On a single row, oneDNN's last bit depends on the address, so the buffer is aligned.
    const Tensor picked = matrix_in(buffer_, run.count, all.columns).reshaped(run.count, all.columns, all.type);
    for_each_row(run.count, [&](int64_t row) {
      std::memcpy(picked.row_range(row, 1).data, all.row_range(tokens_[run.first + row], 1).data,
                  all.columns * size_of(all.type));
    });
    return picked;
  }

 private:
  const int32_t* tokens_;
  AlignedBuffer buffer_;
};

void multiply_in_int8(CpuBackend& backend, RunReader& reader, std::span<const ExpertRun> runs, const ExpertInput& input,
                      const ExpertMatrices& expert, Direction direction, const Tensor& scratch, const Tensor& result) {
  const Tensor codes = scratch.reshaped(result.columns, expert.depth(direction), DType::i8);
  ProfileScope(backend, labels::dequantize)->requantize_to_int8(expert.stack, direction, codes);
  const float unit = int8_unit(backend.kind(), codes.columns);
  for (const ExpertRun& run : runs) {
    Tensor accumulators = run.in(result);  // each becomes the float in its place
    accumulators.type = DType::i32;
    backend.matmul(reader.read(input.codes, run), transpose(codes), 1, accumulators, Write::replace);
    const float* column_absmax = expert.stack.absmax_for(direction).row<float>();
    for_each_row(run.count, [&](int64_t row) {
      const float row_absmax = input.absmax.row<float>()[reader.source_of(run.first + row)];
      float* values = result.row<float>(run.first + row);
      for (int64_t i = 0; i < result.columns; ++i) {
        int32_t sum = 0;
        std::memcpy(&sum, values + i, sizeof sum);
        values[i] = static_cast<float>(sum) * unit * column_absmax[i] * row_absmax;
      }
    });
  }
}

void multiply_exactly(CpuBackend& backend, RunReader& reader, std::span<const ExpertRun> runs, const ExpertInput& input,
                      const ExpertMatrices& expert, Direction direction, const Tensor& scratch, const Tensor& result) {
  const bool suits_few_rows = direction == Direction::forward && (expert.inputs() | expert.outputs()) % 8 == 0;
  if (suits_few_rows && runs[0].count <= most_few_rows)
    return multiply_few_rows(reader.read(input.values, runs[0]), expert.stack, runs[0].in(result));
  Tensor weights = expert.stack.values;
  if (expert.stack.quantization != Quantization::none) {
    weights = scratch.reshaped(expert.outputs(), expert.inputs(), DType::f32);
    ProfileScope(backend, labels::dequantize)->dequantize(expert.stack, weights);
  }
  for (const ExpertRun& run : runs) {
    backend.matmul(reader.read(input.values, run), {weights, direction == Direction::forward}, 1, run.in(result),
                   Write::replace);
  }
}

}  // namespace

std::unique_ptr<ExpertOperations> CpuBackend::experts() { return std::make_unique<CpuExperts>(*this); }

void CpuExperts::measure_int8_absmax(const ExpertMatrices& weights, Direction direction) {
  for (int64_t expert = 0; expert < weights.experts; ++expert)
    backend_.measure_int8_absmax(weights.range(expert, 1).stack, direction);
}

void CpuExperts::matmul(const Routing& routing, const ExpertInput& input, const ExpertMatrices& weights,
                        Direction direction, const ExpertDelta& delta, const Tensor& scratch, const Tensor& result) {
  const ProfileScope scope(backend_, input.codes.empty() ? labels::expert_matmul : labels::expert_int8_matmul);
  RunReader reader(routing, input.row_per);
  const auto multiply = input.codes.empty() ? multiply_exactly : multiply_in_int8;
  for (int64_t expert = 0; expert < weights.experts; ++expert) {
    const std::vector<ExpertRun> runs = runs_of(routing, expert);
    if (runs.empty()) continue;
    multiply(backend_, reader, runs, input, weights.range(expert, 1), direction, scratch, result);
    if (delta.low.empty()) continue;
    for (const ExpertRun& run : runs) {
      backend_.matmul(run.in(delta.low), transpose(part_of_expert(routing, delta.factor, expert)), 1, run.in(result),
                      Write::add);
    }
  }
}

void CpuExperts::project(const Routing& routing, const ExpertInput& input, const Tensor& factor, float scale,
                         const Tensor& low) {
  RunReader reader(routing, input.row_per);
  for (int64_t expert = 0; expert < routing.experts(); ++expert) {
    for (const ExpertRun& run : runs_of(routing, expert)) {
      backend_.matmul(reader.read(input.values, run), part_of_expert(routing, factor, expert), scale, run.in(low),
                      Write::replace);
    }
  }
}

void CpuExperts::add_factor_gradient(const Routing& routing, const ExpertInput& input, const Tensor& low,
                                     const Tensor& gradient) {
  RunReader reader(routing, input.row_per);
  for (int64_t expert = 0; expert < routing.experts(); ++expert) {
    for (const ExpertRun& run : runs_of(routing, expert)) {
      backend_.matmul(transpose(reader.read(input.values, run)), run.in(low), 1,
                      part_of_expert(routing, gradient, expert), Write::add);
    }
  }
}

}  // namespace pptrain::cpu
