// The keys' and values' gradients. Scores are transposed here: a row is a key.
//
// Two warps share some keys. The value warp keeps K, finds the weights and sums dV. The key warp keeps V, gets the
// weights through shared memory and sums dK. So a warp has room for twice the rows, and needs half the ldmatrix for an
// mma. The barrier lies in the middle of the key warp's turn: each warp's arithmetic runs under the other's products.

#include "attention_tiles.cuh"

namespace pptrain::cuda {
namespace {

/// Each pair of warps keeps `pair_rows` keys, and `turn_queries` queries of one head pass in a turn.
template <class Head, int pair_rows, int block_pairs, int turn_queries>
struct KeyTiling {
  using Kind = Head;
  static constexpr int rows = pair_rows;
  static constexpr int pairs = block_pairs;
  static constexpr int queries = turn_queries;
  static constexpr int keys = rows * pairs;
  static constexpr int threads = 2 * pairs * warp_size;
  /// The two warps use one each, and the rest are on their way. sm_75 copies at once, and has little room.
  static constexpr int stages = Kind::is_f16 ? 3 : 4;
  static constexpr int ahead = stages - 2;
  static_assert(keys % queries == 0);

  // Shared memory has the stages, and then the weights of two turns. On their way in and out, the kept rows borrow all
  // but the first stage.
  static constexpr int tile_bytes = queries * Kind::row_bytes;
  static constexpr int stage_bytes = 2 * tile_bytes + 2 * queries * 4;
  static constexpr int weight_bytes = keys * queries * 2;
  static constexpr int shared_bytes =
      std::max(stage_bytes + 2 * keys * Kind::row_bytes, stages* stage_bytes + 2 * weight_bytes);
  static_assert(shared_bytes <= Kind::most_shared_bytes);
};

struct KeyGradientInput : AttentionInput {
  Rows<const int32_t> tile_order;
  Rows<const int32_t> last_queries;
  Rows<const Half> output_gradient;
  Rows<const float> log_sum_exp;
  Rows<const float> deltas;
  int splits;  ///< blocks that share out the query heads of the same keys
};

/// The queries of a turn, their outputs' gradients, their log sums and their deltas.
template <class Tiling>
struct QueryStage {
  using Tile = HeadTile<typename Tiling::Kind>;

  PPTRAIN_DEVICE explicit QueryStage(unsigned turn)
      : queries{start_of_shared() + turn % Tiling::stages * Tiling::stage_bytes},
        incoming{queries.address + Tiling::tile_bytes} {}

  /// The key warps call it.
  PPTRAIN_DEVICE void start_loading(const KeyGradientInput& input, int query, int head) const {
    constexpr int loaders = Tiling::pairs * warp_size;
    queries.template start_loading<Tiling::queries, loaders>({input.qkv, query, head, input.head_size});
    incoming.template start_loading<Tiling::queries, loaders>({input.output_gradient, query, head, input.head_size});
    constexpr unsigned vectors = Tiling::queries / 4;
    if (threadIdx.x >= 2 * vectors) return;
    const float* all = threadIdx.x < vectors ? input.log_sum_exp.data : input.deltas.data;
    start_copy(numbers() + threadIdx.x * vector_bytes,
               all + (head * static_cast<unsigned>(input.deltas.stride) + query + threadIdx.x % vectors * 4));
  }

  /// Of one of the lane's columns.
  PPTRAIN_DEVICE float log_sum(int column) const { return number(0, column); }
  PPTRAIN_DEVICE float delta(int column) const { return number(Tiling::queries, column); }

  Tile queries;
  Tile incoming;

 private:
  PPTRAIN_DEVICE uint32_t numbers() const { return incoming.address + Tiling::tile_bytes; }
  PPTRAIN_DEVICE float number(int first, int column) const {
    const float2 pair = in_shared<float2>(numbers() + lane() % 4 * 8 + 4 * (first + column / 2 * 8));
    return column % 2 == 0 ? pair.x : pair.y;
  }
};

/// A block's turns go from the last query that sees its keys down to the first, through its heads at each step.
template <class Tiling>
class KeyWarp {
 public:
  using Kind = typename Tiling::Kind;
  using OwnRows = KeptRows<Kind, Tiling::rows, true>;
  using Scores = Sums<Kind, Tiling::rows, Tiling::queries>;
  using Result = Sums<Kind, Tiling::rows, Kind::width>;
  using Stage = QueryStage<Tiling>;
  using Factors = LeftFactors<Tiling::rows>;

  PPTRAIN_DEVICE explicit KeyWarp(const KeyGradientInput& input) : input_(input) {
    constexpr int blocks_in_tile = tile_tokens / Tiling::keys;
    block_key_ = uniform(input.tile_order.data[blockIdx.y / blocks_in_tile]) * tile_tokens +
                 static_cast<int>(blockIdx.y % blocks_in_tile) * Tiling::keys;
    key_head_ = uniform(static_cast<int>(blockIdx.x) / input.splits);
    first_head_ = uniform(key_head_ * input.group + split() * input.group / input.splits);
    end_head_ = uniform(key_head_ * input.group + (split() + 1) * input.group / input.splits);
    now_ = next_ = {last_query(block_key_ + Tiling::keys - 1) / Tiling::queries * Tiling::queries, first_head_};
    turns_ = ((now_.query - block_key_) / Tiling::queries + 1) * (end_head_ - first_head_);
    warp_ = uniform(warp());
    key_ = block_key_ + warp_ % Tiling::pairs * Tiling::rows;
  }

  PPTRAIN_DEVICE void run(const Rows<Half>& gradient, const Rows<float>& partial_sums) {
    const int kept_head = input_.query_heads + key_head_ + (is_key_warp() ? input_.key_heads : 0);
    OwnRows kept(start_of_shared() + Tiling::stage_bytes + warp_ * Tiling::rows * Kind::row_bytes,
                 {input_.qkv, key_, kept_head, input_.head_size});
    if (is_key_warp()) start_loading(0);
    commit_copies();
    all_see_until_ = last_query(key_);
    some_see_until_ = last_query(key_ + Tiling::rows - 1);
    kept.settle();
    __syncthreads();

    Result result;
    is_key_warp() ? sum_key_gradient(kept, result) : sum_value_gradient(kept, result);
    __syncthreads();

    const int head = key_head_ + (is_key_warp() ? 0 : input_.key_heads);
    const float factor = is_key_warp() ? input_.scale : 1;
    if (split() == 0) return result.store({gradient, key_, head, input_.head_size}, factor, kept.tile);
    const HeadRows<float> own(partial_sums, (split() - 1) * input_.tokens + key_, head, input_.head_size);
    result.for_each([&](float value, int row, int column) {
      if (column % 2 == 1 || 4 * column >= own.size) return;
      float* place = own.data + Result::row_in_warp(row) * own.stride + Result::column_in_warp(column);
      *reinterpret_cast<float2*>(place) = {value * factor, result.at(row, column + 1) * factor};
    });
  }

 private:
  struct Turn {
    int query;
    int head;
  };

  PPTRAIN_DEVICE int split() const { return static_cast<int>(blockIdx.x) % input_.splits; }
  PPTRAIN_DEVICE bool is_key_warp() const { return warp_ < Tiling::pairs; }
  PPTRAIN_DEVICE int last_query(int key) const { return uniform(input_.last_queries.data[key]); }
  PPTRAIN_DEVICE bool is_seen() const { return now_.query + Tiling::queries > key_ && now_.query <= some_see_until_; }

  PPTRAIN_DEVICE void advance(Turn& turn) const {
    if (++turn.head == end_head_) turn = {turn.query - Tiling::queries, first_head_};
  }

  /// Commits a group even past the last turn, so that the waits can count.
  PPTRAIN_DEVICE void start_loading(unsigned turn) {
    if (next_.query >= block_key_) {
      Stage(turn).start_loading(input_, next_.query, next_.head);
      advance(next_);
    }
    commit_copies();
  }

  /// Where the lane's weights for 16 keys and 16 queries pass from the value warp to the key warp.
  PPTRAIN_DEVICE uint4& handed_weights(unsigned turn, int query, int fragment) const {
    const uint32_t own = start_of_shared() + Tiling::stages * Tiling::stage_bytes +
                         (key_ - block_key_) * Tiling::queries * 2 + lane() * vector_bytes;
    return in_shared<uint4>(own + turn % 2 * Tiling::weight_bytes + query * Tiling::rows * 2 +
                            fragment * warp_size * vector_bytes);
  }

  PPTRAIN_DEVICE void hand_over(unsigned turn, int query, const Factors& weights) const {
#pragma unroll
    for (int i = 0; i < Tiling::rows / fragment_rows; ++i) {
      const uint32_t(&pairs)[4] = weights.fragments[i];
      handed_weights(turn, query, i) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  PPTRAIN_DEVICE Factors take_over(unsigned turn, int query) const {
    Factors weights;
#pragma unroll
    for (int i = 0; i < Tiling::rows / fragment_rows; ++i) {
      const uint4 bits = handed_weights(turn, query, i);
      uint32_t(&pairs)[4] = weights.fragments[i];
      pairs[0] = bits.x, pairs[1] = bits.y, pairs[2] = bits.z, pairs[3] = bits.w;
    }
    return weights;
  }

  PPTRAIN_DEVICE void mask_if_on_edge(Scores& scores) const {
    if (now_.query >= key_ + Tiling::rows - 1 && now_.query + Tiling::queries - 1 <= all_see_until_) return;
#pragma unroll
    for (int row = 0; row < Scores::own_rows; ++row) {
      const int key = key_ + Scores::row_in_warp(row);
      scores.mask(row, key - now_.query, input_.last_queries.data[key] - key);
    }
  }

  PPTRAIN_DEVICE void sum_value_gradient(const OwnRows& keys, Result& result) {
    for (unsigned turn = 0; turn < turns_; ++turn, advance(now_)) {
      ptx::meet_other_warps();
      if (!is_seen()) continue;
      const Stage stage(turn);
      Scores scores = keys.template scores<Tiling::queries>(input_, stage.queries);
      mask_if_on_edge(scores);
      Scores weights;
      const auto weight_at = [&](int row, int column) { return weights.at(row, column); };
      // The key warp has no scores, so the cap's slope goes with the weights that it gets.
      const auto weigh = [&](int row, int column) {
        const float score = scores.at(row, column);
        weights.at(row, column) = ptx::exp2(fmaf(score, input_.score_to_exponent, -log2_e * stage.log_sum(column)));
        return weight_at(row, column) * slope_at<Kind>(score);
      };
#pragma unroll
      for (int query = 0; query < Tiling::queries; query += fragment_rows) {
        // The key warp rounds their product again, so they travel in fp16, which has three more bits than bf16.
        hand_over(turn, query, Scores::template rounded<true>(query, weigh));
        result.add_weighted(Scores::rounded(query, weight_at), stage.incoming, query);
      }
    }
    ptx::meet_other_warps();
  }

  /// These warps also load all stages.
  PPTRAIN_DEVICE void sum_key_gradient(const OwnRows& values, Result& result) {
    // Afterwards the value warps have handed over this turn's weights, and start on the next stage.
    const auto meet_value_warps = [] {
      await_copies<Tiling::ahead - 1>();
      ptx::meet_other_warps();
    };
#pragma unroll
    for (int turn = 1; turn < Tiling::ahead; ++turn) start_loading(turn);
    ptx::meet_other_warps();
    start_loading(Tiling::ahead);
    for (unsigned turn = 0; turn < turns_; ++turn, advance(now_)) {
      if (!is_seen()) {
        meet_value_warps();
        start_loading(turn + 1 + Tiling::ahead);
        continue;
      }
      const Stage stage(turn);
      Scores weight_gradients = values.template times<Tiling::queries>(stage.incoming);
      meet_value_warps();
      Factors factors[Tiling::queries / fragment_rows];
#pragma unroll
      for (int query = 0; query < Tiling::queries; query += fragment_rows) {
        Factors weights = take_over(turn, query);
        factors[query / fragment_rows] = Scores::rounded(query, [&](int row, int column) {
          return half_of<true>(weights.pair(row, column / 2 % 2), column % 2) *
                 (weight_gradients.at(row, column) - stage.delta(column));
        });
      }
      start_loading(turn + 1 + Tiling::ahead);
#pragma unroll
      for (int query = 0; query < Tiling::queries; query += fragment_rows) {
        result.add_weighted(factors[query / fragment_rows], stage.queries, query);
      }
    }
  }

  const KeyGradientInput& input_;
  int block_key_;
  int key_head_;
  int first_head_;
  int end_head_;
  Turn now_;
  Turn next_;  ///< to be loaded
  unsigned turns_;
  int warp_;
  int key_;
  int all_see_until_ = 0;
  int some_see_until_ = 0;
};

/// The first split writes `gradient`, and the others their rows of `partial_sums`.
template <class Tiling>
__global__ void __launch_bounds__(Tiling::threads, 1)
    key_gradient_kernel(const KeyGradientInput input, Rows<Half> gradient, Rows<float> partial_sums) {
  if (Tiling::Kind::runs_here()) KeyWarp<Tiling>(input).run(gradient, partial_sums);
}

/// In a fixed order, so that it repeats to the bit.
__global__ void add_splits_kernel(Cells cells, int tokens, int splits, Rows<const Half> first,
                                  Rows<const float> partial_sums, Rows<Half> gradient) {
  const Cells::Cell cell = cells.mine();
  if (!cell.exists) return;
  Vector sum = load(first[cell.row] + cell.column);
  for (int split = 1; split < splits; ++split) {
    sum = sum + load(partial_sums[(split - 1) * tokens + cell.row] + cell.column);
  }
  store(gradient[cell.row] + cell.column, sum);
}

/// Splits until the longest block is little more than an SM's share of the work. It assumes one sequence, the worst
/// case, so that the kernels that run depend only on sizes that the warm-up has seen.
int count_splits(const AttentionCard& card, const Attention& attention, int block_keys, int64_t most) {
  constexpr double fewest_queries = 512;  // for a split, below which adding the splits costs more than they save
  const auto tokens = static_cast<double>(attention.qkv.rows);
  const double longest = std::min<double>(tokens, static_cast<double>(attention.window) + block_keys);
  const double all = (tokens - (longest - block_keys) / 2) * longest / block_keys * attention.heads.key_heads;
  const int group = attention.heads.group();
  int splits = 1;
  while (splits <= std::min<int64_t>(group, most) / 2 && longest * group / (2 * splits) >= fewest_queries &&
         longest / splits > 1.2 * all / card.multiprocessors) {
    splits *= 2;
  }
  return splits;
}

}  // namespace

void find_key_value_gradient(const AttentionCard& card, const Attention& attention, const TileOrder& order,
                             const AttentionGradients& gradients, const Tensor& workspace) {
  expect(attention.log_sum_exp.stride == gradients.scratch.stride && gradients.scratch.stride % 4 == 0,
         "log sums and scratch in like rows of whole vectors");
  const Tensor gradient = gradients.qkv.column_range(attention.heads.query_width(), 2 * attention.heads.key_width());
  const auto tokens = static_cast<int>(gradient.rows);
  const auto run = [&]<class Tiling>(Tiling) {
    const int splits = count_splits(card, attention, Tiling::keys, 1 + workspace.count() / gradient.count());
    const Tensor partial_sums = workspace.reshaped((splits - 1) * gradient.rows, gradient.columns);
    launch(key_gradient_kernel<Tiling>,
           {"finding the keys' gradient", card.stream, dim3(attention.heads.key_heads * splits, tokens / Tiling::keys),
            Tiling::threads, Tiling::shared_bytes},
           {AttentionInput(attention), order.key_tiles, order.last_queries, gradients.output, attention.log_sum_exp,
            gradients.scratch, splits},
           gradient, partial_sums);
    if (splits == 1) return;
    const Cells cells(gradient);
    launch(add_splits_kernel, cells.shape("adding the keys' gradients", card.stream), cells, tokens, splits, gradient,
           partial_sums, gradient);
  };
  visit_head_kind(attention, [&]<class Kind>(Kind) {
    if constexpr (Kind::width == 64) {
      constexpr int queries = Kind::is_f16 ? 32 : 64;
      run(KeyTiling<Kind, 32, 4, queries>());
    } else if constexpr (Kind::width == 128) {
      constexpr int rows = Kind::is_f16 || Kind::is_capped ? 16 : 32;  // with 32, the cap would spill
      run(KeyTiling<Kind, rows, 4, 32>());
    } else {
      constexpr int pairs = Kind::is_f16 ? 2 : 4;
      run(KeyTiling<Kind, 16, pairs, 16>());
    }
  });
}

}  // namespace pptrain::cuda
