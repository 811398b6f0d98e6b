#include "attention_queries.cuh"

namespace pptrain::cuda {
namespace {

/// Softmax over keys that come a few at a time. A weight is 2^(exponent - reference).
template <class Scores>
struct RunningSoftmax {
  static constexpr int rows = Scores::own_rows;
  /// Rescaling is lazy: the references follow the rows' maxima only once a weight in the warp would exceed 2^this.
  static constexpr float most_excess = 8;

  PPTRAIN_DEVICE RunningSoftmax() {
#pragma unroll
    for (float& reference : references) reference = least_exponent;
  }

  /// The maxima skip a NaN, but its weight is NaN all the same.
  template <class Result>
  PPTRAIN_DEVICE void make_room(Scores& scores, float to_exponent, Result& result) {
    float largest[rows] = {};
    scores.for_each(
        [&](float score, int row, int column) { largest[row] = column == 0 ? score : fmaxf(largest[row], score); });
    bool exceeds = false;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      largest[row] *= to_exponent;
      exceeds |= largest[row] > references[row] + most_excess;
    }
    if (!__any_sync(all_lanes, exceeds)) return;
    float shrink[rows];
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const float grown =
          reduce_lanes<4>(fmaxf(references[row], largest[row]), [](float a, float b) { return fmaxf(a, b); });
      shrink[row] = ptx::exp2(references[row] - grown);
      references[row] = grown;
      totals[row] *= shrink[row];
    }
    result.for_each([&](float& value, int row, int /*column*/) { value *= shrink[row]; });
  }

  float references[rows];
  float totals[rows] = {};  ///< of the lane's own weights
};

template <class Tiling>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks)
    attend_kernel(const AttentionInput input, Rows<const int32_t> tile_order, Rows<Half> output,
                  Rows<float> log_sum_exp) {
  using Warp = QueryWarp<Tiling>;
  using Scores = typename Warp::Scores;
  if (!Tiling::Kind::runs_here()) return;
  Warp own(input, tile_order);
  auto queries = own.start_loading(0, input.qkv);
  own.start_loading_first_keys();
  queries.settle();

  RunningSoftmax<Scores> softmax;
  typename Warp::Result result;
  own.stream_keys(queries, [&](Scores& scores, const auto& /*keys*/, const auto& values) {
    softmax.make_room(scores, input.score_to_exponent, result);
    const auto weigh = [&](int row, int column) {
      const float weight = ptx::exp2(scores.at(row, column) * input.score_to_exponent - softmax.references[row]);
      softmax.totals[row] += weight;
      return weight;
    };
#pragma unroll
    for (int key = 0; key < Tiling::keys; key += fragment_rows) {
      result.add_weighted(Scores::rounded(key, weigh), values, key);
    }
  });

  // The sink is the last key, and has no value.
  const float sink = input.sink(own.head);
  float inverses[Scores::own_rows];
#pragma unroll
  for (int row = 0; row < Scores::own_rows; ++row) {
    const float reference = fmaxf(softmax.references[row], sink);
    const float shrink = ptx::exp2(softmax.references[row] - reference);
    const float total = reduce_lanes<4>(softmax.totals[row], Sum()) * shrink + ptx::exp2(sink - reference);
    inverses[row] = shrink * ptx::reciprocal(total);
    if (lane() % 4 == 0) log_sum_exp[own.head][own.query(row)] = (reference + log2f(total)) * (1 / log2_e);
  }
  result.for_each([&](float& value, int row, int /*column*/) { value *= inverses[row]; });
  own.store(result, 1, output, queries);
}

}  // namespace

void find_output(const AttentionCard& card, const Attention& attention, const TileOrder& order) {
  const auto run = [&]<class Tiling>(Tiling) {
    launch(attend_kernel<Tiling>, Tiling::template shape<1>("attending", card.stream, attention),
           AttentionInput(attention), order.query_tiles, attention.output, attention.log_sum_exp);
  };
  if (attention.heads.size == wide_head_size) return run(WideQueryTiling<32>());
  visit_head_kind(attention, [&]<class Kind>(Kind) {
    if constexpr (std::is_same_v<Kind, HeadKind<128, false, false>>) {
      if (card.is_roomy) return run(QueryTiling<Kind, 32, 64, Kept::in_shared, 2>());
    }
    if constexpr (Kind::width == 64) {
      run(QueryTiling<Kind, 32, 64, Kept::in_registers, 2>());
    } else if constexpr (Kind::width == 128) {
      constexpr int blocks = Kind::is_f16 ? 2 : 3;
      run(QueryTiling<Kind, 16, 32, Kept::in_registers, blocks>());
    } else if constexpr (Kind::is_f16) {
      run(QueryTiling<Kind, 16, 16, Kept::in_shared, 2>());
    } else {
      run(QueryTiling<Kind, 16, 32, Kept::in_registers, 2>());
    }
  });
}

}  // namespace pptrain::cuda
