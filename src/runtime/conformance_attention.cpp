#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "decoded_passes.hpp"
#include "packed_positions.hpp"

namespace pptrain {
namespace {

/// One query at a time, straight from the definition.
struct AttentionReference {
  AttentionReference(const HeadShape& heads, double scale, int window, double score_cap,
                     const std::vector<int32_t>& positions, const Matrix& qkv, const Matrix& incoming,
                     const Matrix& head_sinks)
      : output(qkv.rows, heads.query_width()),
        log_sum_exp(heads.query_heads, qkv.rows),
        gradient(qkv.rows, qkv.columns),
        cap(score_cap),
        sinks(head_sinks) {
    for (int64_t token = 0; token < qkv.rows; ++token) {
      for (int64_t head = 0; head < heads.query_heads; ++head) {
        add_query(heads, scale, token - std::min(positions[token], window - 1), token, head, qkv, incoming);
      }
    }
  }

  void add_query(const HeadShape& heads, double scale, int64_t first, int64_t token, int64_t head, const Matrix& qkv,
                 const Matrix& incoming) {
    const int64_t q = head * heads.size;
    const int64_t k = heads.query_width() + head / heads.group() * heads.size;
    const int64_t v = k + heads.key_width();
    const auto dot = [&](const Matrix& own, int64_t other, int64_t other_column) {
      const double* row = &own.values[token * own.columns + q];
      return std::inner_product(row, row + heads.size, &qkv.values[other * qkv.columns + other_column], 0.0);
    };
    const auto squashed = [&](int64_t key) { return cap > 0 ? std::tanh(scale * dot(qkv, key, k) / cap) : 0; };
    std::vector<double> weights;
    for (int64_t key = first; key <= token; ++key)
      weights.push_back(std::exp(cap > 0 ? cap * squashed(key) : scale * dot(qkv, key, k)));
    const double sum = std::reduce(weights.begin(), weights.end(), sinks.rows > 0 ? std::exp(sinks(0, head)) : 0);
    log_sum_exp(head, token) = std::log(sum);
    double mean = 0;
    for (int64_t key = first; key <= token; ++key) mean += weights[key - first] / sum * dot(incoming, key, v);
    for (int64_t key = first; key <= token; ++key) {
      const double weight = weights[key - first] / sum;
      const double score_gradient = scale * weight * (dot(incoming, key, v) - mean) * (1 - std::pow(squashed(key), 2));
      for (int64_t i = 0; i < heads.size; ++i) {
        output(token, q + i) += weight * qkv(key, v + i);
        gradient(token, q + i) += score_gradient * qkv(key, k + i);
        gradient(key, k + i) += score_gradient * qkv(token, q + i);
        gradient(key, v + i) += weight * incoming(token, q + i);
      }
    }
  }

  Matrix output;
  Matrix log_sum_exp;
  Matrix gradient;
  double cap;
  Matrix sinks;
};

/// Spreads the rise over the first 16 columns of each head, in sixteenths, which every type holds exactly.
void add_rise(const HeadShape& heads, double rise, Matrix& qkv) {
  const double last_key = rise * std::sqrt(heads.size) / 32;
  for (int64_t token = 0; token < qkv.rows; ++token) {
    const double share = static_cast<double>(token) / static_cast<double>(qkv.rows) - 0.5;
    for (int64_t column = 0; column < heads.query_width() + heads.key_width(); ++column) {
      if (column % heads.size >= 16) continue;
      qkv(token, column) = column < heads.query_width() ? 2 : std::round(16 * last_key * share) / 16;
    }
  }
}

/// The same sequences as generation runs them. Each pass has two rows of filler.
void check_cached(Trial& trial, Attention attention, const std::vector<int32_t>& lengths, const Matrix& qkv,
                  const Matrix& output) {
  const HeadShape& heads = attention.heads;
  const int64_t capacity = std::min(attention.window, std::ranges::max(lengths));
  const SequenceCache cache{trial.blank(std::ssize(lengths) * capacity, 2 * heads.key_width()), capacity};
  const auto decoding = trial.backend.decoding();
  for (const DecodedPass& pass : decoded_passes(trial, lengths)) {
    const int64_t first = pass.rows.prompt_rows;
    const int64_t count = pass.rows.count() - first;
    attention.qkv = trial.put(pass.pick(qkv));
    attention.output = trial.blank(first + count + 2, heads.query_width());
    decoding->store(attention.qkv.column_range(heads.query_width(), cache.rows.columns), pass.rows, cache);
    decoding->attend(attention, pass.rows, cache);
    trial.compare(
        "cached", attention.output.row_range(first, count + 2),
        {count + 2, output.columns,
         [&](int64_t row, int64_t column) { return row < count ? output(pass.tokens[first + row], column) : 0; }},
        4);
  }
}

/// With a `rise`, scores grow by that much from the first key to the last, so that a running softmax must rescale.
/// With a `sink_size`, the heads have sinks within that of 0.
void check_case(Trial& trial, HeadShape heads, const std::vector<int32_t>& lengths, int window = no_window,
                float cap = 0, double rise = 0, double sink_size = 0) {
  const int64_t given = std::reduce(lengths.begin(), lengths.end());
  const int64_t tokens = trial.tokens(given);
  trial.begin(fmt::format("attention {} tokens in {} sequences, {} + {} heads of {}", given, lengths.size(),
                          heads.query_heads, heads.key_heads, heads.size));
  const std::vector<int32_t> positions = packed_positions(lengths, tokens);
  Matrix qkv = trial.random(tokens, heads.qkv_width(), 2);
  if (rise > 0) add_rise(heads, rise, qkv);
  const Matrix incoming = trial.random(tokens, heads.query_width());
  const float scale = 1.0F / std::sqrt(static_cast<float>(heads.size));
  const Matrix sinks = trial.random(sink_size > 0 ? 1 : 0, heads.query_heads, sink_size, DType::f32);
  const AttentionReference reference(heads, scale, window, cap, positions, qkv, incoming, sinks);

  const Attention attention{heads,
                            scale,
                            trial.put(positions),
                            trial.put(qkv),
                            trial.blank(tokens, heads.query_width()),
                            trial.blank(heads.query_heads, tokens, DType::f32),
                            window,
                            cap,
                            sink_size > 0 ? trial.put(sinks, DType::f32) : Tensor{}};
  trial.backend.attend(attention);
  // The weights are rounded before each product, and a gradient passes two of them and the rounded output.
  trial.compare("output", attention.output, reference.output, 4);
  trial.compare("log sums", attention.log_sum_exp, reference.log_sum_exp, 4);
  const Tensor gradient = trial.blank(tokens, heads.qkv_width());
  trial.backend.attend_backward(attention,
                                {trial.put(incoming), gradient, trial.blank(heads.query_heads, tokens, DType::f32)});
  trial.compare("gradient", gradient, reference.gradient, 12);
  check_cached(trial, attention, lengths, qkv, reference.output);
}

}  // namespace

void check_attention(Trial& trial, Depth depth) {
  check_case(trial, {2, 1, 64}, {70, 1, 30});
  check_case(trial, {1, 1, 128}, {17, 66, 40});
  check_case(trial, {1, 1, 256}, {9, 40}, 19, 2);
  check_case(trial, {8, 1, 16}, {128});  // so many heads for so few keys that a GPU splits their sums
  if (depth == Depth::quick) return;
  check_case(trial, {2, 1, 256}, {150, 70, 30});
  check_case(trial, {2, 2, 96}, {3, 300}, 130);
  check_case(trial, {2, 1, 128}, {200, 20}, 1, 1.5F);
  check_case(trial, {2, 1, 160}, {100}, 32, 50);
  check_case(trial, {3, 1, 48}, {260}, 65, 3);
  check_case(trial, {3, 3, 64}, {1});
  check_case(trial, {3, 1, 64}, {127, 129, 1, 31, 33, 63});
  check_case(trial, {4, 2, 128}, {128, 64, 32, 16, 16, 200});
  check_case(trial, {2, 1, 128}, {5, 600});
  std::vector<int32_t> short_ones(60);
  for (int32_t& length : short_ones) length = 1 + trial.random_below(12);
  check_case(trial, {2, 2, 64}, short_ones);
  for (int size = 16; size <= 256; size += 16)
    check_case(trial, {1, 1, size}, {size / 4 + 20, 40}, 50, size % 48 == 0 ? 4 : 0);
  // Windows that end just before, at and after the edge of a tile.
  for (const int window : {31, 64, 129}) check_case(trial, {1, 1, 128}, {33, 223}, window);
  check_case(trial, {22, 2, 32}, {40, 9});  // more heads to a key head than one warp takes from the cache
  check_case(trial, {7, 1, 80}, {290, 15});
  check_case(trial, {8, 2, 32}, {250}, 200, 5);
  check_case(trial, {1, 1, 64}, {256}, no_window, 0, 16);
  check_case(trial, {1, 1, 128}, {256}, no_window, 0, 16);
  check_case(trial, {4, 2, 64}, {90, 1, 30}, 19, 0, 0, 4);
  check_case(trial, {3, 1, 128}, {128}, no_window, 0, 16, 12);
  if (trial.precision == DType::f16) return;  // heads of 512 have no kernels in fp16
  check_case(trial, {4, 2, 512}, {50, 1, 60});
  check_case(trial, {3, 1, 512}, {150, 20}, 70, 0, 0, 4);
  check_case(trial, {1, 1, 512}, {128}, no_window, 0, 16);
}

}  // namespace pptrain
