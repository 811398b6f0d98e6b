// Attention to the cache and the delta rule's state are checked beside their training passes.

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "pptrain/backend/decoding.hpp"
#include "trial.hpp"

namespace pptrain {
namespace {

void check_few_rows(Trial& trial, int64_t rows, int64_t outputs, int64_t inputs, DType stored,
                    Quantization format = Quantization::nf4) {
  trial.begin(
      fmt::format("{} rows with {} x {} in {} from {}", rows, outputs, inputs, name_of(format), name_of(stored)));
  const auto decoding = trial.backend.decoding();
  const bool is_quantized = format != Quantization::none;
  Tensor weights = trial.put(trial.random(outputs, inputs, 0.1, stored), stored);
  FrozenMatrix matrix{format, weights, {}, {}, 0.75F};
  if (!decoding->reads_directly(matrix, rows)) return;
  if (is_quantized) {
    matrix.values = trial.blank(outputs, inputs / weights_per_element(format), DType::u8);
    matrix.scales = trial.blank(outputs, inputs / block_size, stored);
    trial.backend.quantize(std::exchange(weights, trial.blank(outputs, inputs)), matrix);
    trial.backend.dequantize(matrix, weights);
  }
  const Matrix input = trial.random(rows, inputs);
  const Tensor result = trial.blank(rows + 3, outputs);
  decoding->matmul(trial.put(input), matrix, result);
  // A GPU rounds the level, the scale and their product, where dequantizing rounds once.
  trial.compare("result", result.top(rows), matmul_of(input, transposed(trial.get(weights)), 0.75, {rows, outputs}), 5);
  trial.compare_exactly("filler", result.row_range(rows, 3), {3, outputs});
}

/// What the definition gives each token of a row. A token outside top-p has minus infinity.
std::vector<double> draw_scores(const Matrix& logits, int64_t row, const Draw& draw, double top_p, uint32_t key) {
  std::vector<double> scores(draw.vocabulary);
  for (int token = 0; token < draw.vocabulary; ++token)
    scores[token] = draw.cap > 0 ? draw.cap * std::tanh(logits(row, token) / draw.cap) : logits(row, token);
  if (draw.settings.temperature == 0) return scores;
  for (double& score : scores) score /= draw.settings.temperature;
  std::vector<double> sorted = scores;
  std::ranges::sort(sorted, std::greater());
  std::vector<double> sums(sorted.size());
  std::transform_inclusive_scan(sorted.begin(), sorted.end(), sums.begin(), std::plus(),
                                [&](double score) { return std::exp(score - sorted[0]); });
  const double least = sorted[std::lower_bound(sums.begin(), sums.end() - 1, top_p * sums.back()) - sums.begin()];
  for (int token = 0; token < draw.vocabulary; ++token)
    scores[token] = scores[token] < least ? -INFINITY : scores[token] + gumbel_noise(key, token);
  return scores;
}

/// The last two rows have a logit that is not finite.
void check_draws(Trial& trial, int64_t rows, int vocabulary, DrawSettings settings, float cap = 0) {
  const std::string name =
      fmt::format("draws from {} at temperature {} and top-p {}", vocabulary, settings.temperature, settings.top_p);
  trial.begin(name);
  Matrix logits = trial.random(rows + 2, round_up(vocabulary, 64), 4);
  for (int64_t row = 0; row < rows; ++row) std::fill_n(&logits(row, 0) + vocabulary, logits.columns - vocabulary, 100);
  logits(rows, trial.random_below(vocabulary)) = NAN;
  logits(rows + 1, trial.random_below(vocabulary)) = -INFINITY;
  std::vector<int32_t> keys(logits.rows);
  for (int32_t& key : keys) key = trial.random_below(INT32_MAX);
  const Draw draw{trial.put(logits), vocabulary,      cap,
                  settings,          trial.put(keys), trial.blank(1, logits.rows, DType::i32)};
  trial.backend.decoding()->draw(draw);
  std::vector<int32_t> tokens(logits.rows);
  trial.backend.download(draw.tokens, tokens.data());

  double wrong = tokens[rows] == no_token && tokens[rows + 1] == no_token ? 0 : 1;
  for (int64_t row = 0; row < rows; ++row) {
    // A sum in fp32 may put the edge of top-p on either side of a token.
    const auto wins_at = [&](double top_p) {
      const std::vector<double> scores = draw_scores(logits, row, draw, top_p, keys[row]);
      const auto best = std::ranges::max_element(scores);
      if (settings.temperature == 0 || tokens[row] < 0 || tokens[row] >= vocabulary)
        return tokens[row] == best - scores.begin();
      return scores[tokens[row]] >= *best - 1e-4;
    };
    wrong += wins_at(settings.top_p - 1e-5) || wins_at(settings.top_p + 1e-5) ? 0 : 1;
  }
  trial.comparisons.push_back({name + ": wrong tokens", wrong, 0});
}

}  // namespace

void check_decoding(Trial& trial, Depth depth) {
  check_few_rows(trial, 3, 24, 192, DType::bf16);
  check_draws(trial, 2, 301, {0.7F, 0.6F});
  if (depth == Depth::quick) return;
  check_few_rows(trial, 1, 3000, 64, DType::f16);  // more columns than the blocks take at once
  check_few_rows(trial, 8, 40, 4288, DType::f32);
  check_few_rows(trial, 13, 72, 2368, DType::bf16);
  check_few_rows(trial, 29, 64, 2112, DType::f16);
  check_few_rows(trial, 64, 40, 1216, DType::f32);
  check_few_rows(trial, 101, 96, 320, DType::bf16);
  check_few_rows(trial, 7, 16, 128, DType::bf16, Quantization::int8);
  check_few_rows(trial, 11, 24, 72, trial.precision, Quantization::none);
  check_draws(trial, 6, 3, {});
  check_draws(trial, 3, 32001, {});
  check_draws(trial, 12, 500, {1.5F, 1}, 3);
  check_draws(trial, 12, 77, {1, 0.3F});
  check_draws(trial, 3, 5000, {0.5F, 0.9F});
  check_draws(trial, 3, 100, {2, 0});
}

}  // namespace pptrain
