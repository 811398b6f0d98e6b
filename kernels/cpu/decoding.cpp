#include "decoding.hpp"

#include <bit>

#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

int32_t draw_token(const Draw& draw, int64_t row) {
  Row logits(floats(2 * int64_t{draw.vocabulary}), draw.vocabulary);
  logits = row_of(draw.logits, row).head(draw.vocabulary);
  if ((logits * 0).sum() != 0) return no_token;
  if (draw.cap > 0) logits = (logits / draw.cap).tanh() * draw.cap;
  const float largest = logits.maxCoeff();
  if (draw.settings.temperature == 0)
    return static_cast<int32_t>(std::find(logits.begin(), logits.end(), largest) - logits.begin());

  logits = (logits - largest) / draw.settings.temperature;
  Row weights(logits.data() + draw.vocabulary, draw.vocabulary);
  weights = logits.exp();
  const auto least = std::bit_cast<float>(least_kept_bits(draw.settings.top_p, [&](uint32_t bits) {
    const auto limit = std::bit_cast<float>(bits);
    const float* all = weights.data();
    float mass = 0;
#pragma omp simd reduction(+ : mass)
    for (int token = 0; token < draw.vocabulary; ++token) mass += all[token] >= limit ? all[token] : 0;
    return mass;
  }));
  int32_t winner = 0;
  float best = -INFINITY;
  for (int32_t token = 0; token < draw.vocabulary; ++token) {
    if (weights[token] < least) continue;
    const float score = logits[token] + gumbel_noise(draw.keys.row<uint32_t>()[row], token);
    if (score > best) winner = token;
    best = std::max(best, score);
  }
  return winner;
}

}  // namespace

std::unique_ptr<DecodingOperations> CpuBackend::decoding() { return std::make_unique<CpuDecoding>(); }

void CpuDecoding::matmul(const Tensor& input, const FrozenMatrix& matrix, const Tensor& result) {
  multiply_few_rows(input, matrix, result.top(input.rows));
  for (int64_t row = input.rows; row < result.rows; ++row) row_of(result, row).setZero();
}

void CpuDecoding::store(const Tensor& values, const DecodedRows& rows, const SequenceCache& cache) {
  for (int64_t token = 0; token < rows.count(); ++token) {
    const int32_t position = rows.positions.row<int32_t>()[token];
    if (position + cache.capacity >= rows.lengths.row<int32_t>()[token])
      row_of(cache.rows, cache_row(cache, rows, token, position)) = row_of(values, token);
  }
}

void CpuDecoding::draw(const Draw& draw) {
  for_each_row(draw.logits.rows, [&](int64_t row) { draw.tokens.row<int32_t>()[row] = draw_token(draw, row); });
}

}  // namespace pptrain::cpu
