#include <cfloat>

#include "decoding_cache.cuh"
#include "pptrain/backend/experts.hpp"

namespace pptrain::cuda {
namespace {

__global__ void store_in_cache_kernel(Cells cells, Rows<const Half> values, Rows<const int32_t> lengths,
                                      CachedTokens cache) {
  const auto [token, column, exists] = cells.mine();
  if (!exists) return;
  const int position = cache.positions.data[token];
  if (position + cache.capacity >= lengths.data[token])
    store_bits(&cache.row_of(static_cast<int>(token), position)[column], load_bits(&values[token][column]));
}

/// The logits of a block's row.
struct LogitRow {
  /// Calls `visit(token, logit)` for the thread's share. What is not finite comes as NaN.
  template <class Visit>
  PPTRAIN_DEVICE void for_mine(const Visit& visit) const {
    for_my_columns(vocabulary, [&](int column) {
      const Vector stored = load(logits[blockIdx.x] + column);
#pragma unroll
      for (int i = 0; i < vector_size; ++i) {
        if (column + i < vocabulary) visit(column + i, fabsf(stored[i]) <= FLT_MAX ? capped(stored[i], cap) : NAN);
      }
    });
  }

  /// The first token with the largest `score_of(token, logit)`, or no_token if a score is NaN.
  template <class ScoreOf>
  PPTRAIN_DEVICE int32_t best(const ScoreOf& score_of) const {
    uint64_t own = 0;
    for_mine([&](int token, float logit) {
      own = Max()(own, uint64_t{choice_key(score_of(token, logit))} << 32U | ~static_cast<uint32_t>(token));
    });
    const uint64_t all = reduce_block(own, Max());
    return all >> 32U == choice_key(NAN) ? no_token : static_cast<int32_t>(~static_cast<uint32_t>(all));
  }

  Rows<const Half> logits;
  int vocabulary;
  float cap;
};

__global__ void __launch_bounds__(512)
    draw_kernel(const LogitRow row, DrawSettings settings, Rows<const uint32_t> keys, Rows<int32_t> tokens) {
  int32_t drawn = row.best([](int /*token*/, float logit) { return logit; });
  if (settings.temperature > 0 && drawn != no_token) {
    const float largest = capped(load_one(row.logits[blockIdx.x] + drawn), row.cap);
    const float sharpness = fminf(1 / settings.temperature, FLT_MAX);
    const auto weight_bits = [&](float logit) { return __float_as_uint(exponential((logit - largest) * sharpness)); };
    const uint32_t least = least_kept_bits(settings.top_p, [&](uint32_t bits) {
      float mass = 0;
      row.for_mine([&](int /*token*/, float logit) {
        const uint32_t weight = weight_bits(logit);
        mass += weight >= bits ? __uint_as_float(weight) : 0;
      });
      return reduce_block(mass, Sum());
    });
    const uint32_t key = keys.data[blockIdx.x];
    drawn = row.best([&](int token, float logit) {
      return weight_bits(logit) < least ? -INFINITY : (logit - largest) * sharpness + gumbel_noise(key, token);
    });
  }
  if (threadIdx.x == 0) tokens.data[blockIdx.x] = drawn;
}

}  // namespace

std::unique_ptr<DecodingOperations> CudaBackend::decoding() { return std::make_unique<CudaDecoding>(*this); }

void CudaDecoding::store(const Tensor& values, const DecodedRows& rows, const SequenceCache& cache) {
  const Cells cells(rows.count(), values.columns);
  launch(store_in_cache_kernel, cells.shape("storing in the cache", backend_.stream()), cells, values, rows.lengths,
         {rows, cache});
}

void CudaDecoding::draw(const Draw& draw) {
  launch(draw_kernel, row_blocks("drawing tokens", backend_.stream(), draw.logits),
         {draw.logits, draw.vocabulary, draw.cap}, draw.settings, draw.keys, draw.tokens);
}

}  // namespace pptrain::cuda
