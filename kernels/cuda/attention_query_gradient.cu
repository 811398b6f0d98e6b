#include "attention_queries.cuh"

namespace pptrain::cuda {
namespace {

/// The dot product of a head in two tensors, by four lanes.
template <class Kind>
PPTRAIN_DEVICE float dot_heads(const HeadRows<const Half>& left, const HeadRows<const Half>& right) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < Kind::parts * Kind::width; first += 4 * vector_size) {
    const int column = first + lane() % 4 * vector_size;
    const auto vector_of = [&](const Half* row) {
      const uint4 bits = column < left.size ? load_bits(row + column) : uint4{};
      const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
      return make_vector([&](int i) { return half_of<Kind::is_f16>(pairs[i / 2], i % 2); });
    };
    sum += sum_of(vector_of(left.data) * vector_of(right.data));
  }
  return reduce_lanes<4>(sum, Sum());
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks)
    query_gradient_kernel(const AttentionInput input, Rows<const int32_t> tile_order, Rows<const Half> output,
                          Rows<const Half> output_gradient, Rows<const float> log_sum_exp, Rows<float> all_deltas,
                          Rows<Half> query_gradient) {
  using Kind = typename Tiling::Kind;
  using Warp = QueryWarp<Tiling>;
  using Scores = typename Warp::Scores;
  if (!Kind::runs_here()) return;
  Warp own(input, tile_order);
  auto queries = own.start_loading(0, input.qkv);
  auto incoming = own.start_loading(1, output_gradient);
  own.start_loading_first_keys();

  float log2_totals[Scores::own_rows];
  float deltas[Scores::own_rows];
#pragma unroll
  for (int row = 0; row < Scores::own_rows; ++row) {
    log2_totals[row] = log_sum_exp[own.head][own.query(row)] * log2_e;
    deltas[row] = dot_heads<Kind>({output, own.query(row), own.head, input.head_size},
                                  {output_gradient, own.query(row), own.head, input.head_size});
  }
  // Only now, since no load could pass a store.
#pragma unroll
  for (int row = 0; row < Scores::own_rows; ++row) {
    if (lane() % 4 == 0) all_deltas[own.head][own.query(row)] = deltas[row];
  }
  queries.settle();
  incoming.settle();

  typename Warp::Result result;
  own.stream_keys(queries, [&](Scores& scores, const auto& keys, const auto& values) {
    Scores weight_gradients = incoming.template times<Tiling::keys>(values);
    const auto gradient_at = [&](int row, int column) {
      const float score = scores.at(row, column);
      const float weight = ptx::exp2(score * input.score_to_exponent - log2_totals[row]);
      return weight * slope_at<Kind>(score) * (weight_gradients.at(row, column) - deltas[row]);
    };
#pragma unroll
    for (int key = 0; key < Tiling::keys; key += fragment_rows) {
      result.add_weighted(Scores::rounded(key, gradient_at), keys, key);
    }
  });
  own.store(result, input.scale, query_gradient, queries);
}

}  // namespace

void find_query_gradient(const AttentionCard& card, const Attention& attention, const TileOrder& order,
                         const AttentionGradients& gradients) {
  const auto run = [&]<class Tiling>(Tiling) {
    launch(query_gradient_kernel<Tiling>,
           Tiling::template shape<2>("finding the queries' gradient", card.stream, attention),
           AttentionInput(attention), order.query_tiles, attention.output, gradients.output, attention.log_sum_exp,
           gradients.scratch, gradients.qkv.column_range(0, attention.heads.query_width()));
  };
  if (attention.heads.size == wide_head_size) return run(WideQueryTiling<16>());
  visit_head_kind(attention, [&]<class Kind>(Kind) {
    if constexpr (std::is_same_v<Kind, HeadKind<128, false, false>>) {
      if (card.is_roomy) return run(QueryTiling<Kind, 32, 32, Kept::in_shared, 2>());
    }
    if constexpr (Kind::width == 64) {
      run(QueryTiling<Kind, 32, 32, Kept::in_registers, 2>());
    } else if constexpr (Kind::width == 128) {
      run(QueryTiling<Kind, 16, 32, Kept::in_registers, 2>());
    } else {
      constexpr int warps = Kind::is_f16 ? 2 : 4;
      run(QueryTiling<Kind, 16, 16, Kept::in_shared, 2, warps>());
    }
  });
}

}  // namespace pptrain::cuda
