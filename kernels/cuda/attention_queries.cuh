#pragma once

// What the two kernels that keep queries share. Their blocks are small, so that several share an SM and one's softmax
// runs under another's products.

#include "attention_tiles.cuh"

namespace pptrain::cuda {

enum class Kept : uint8_t { in_shared, in_registers };

/// Each warp keeps `warp_rows` queries, and `turn_keys` keys pass in a turn. An SM's registers hold `sm_blocks`.
template <class Head, int warp_rows, int turn_keys, Kept kept, int sm_blocks, int block_warps = 4>
struct QueryTiling {
  using Kind = Head;
  static constexpr int rows = warp_rows;
  static constexpr int keys = turn_keys;
  static constexpr bool in_registers = kept == Kept::in_registers;
  static constexpr int blocks = sm_blocks;
  static constexpr int warps = block_warps;
  static constexpr int teams = warps / Kind::parts;
  static constexpr int threads = warps * warp_size;

  // Shared memory has two stages of keys and values, and then what the warps keep. Rows on their way into registers
  // borrow the second stage. Once they have gone, teams exchange their products behind the stages.
  static constexpr int stage_bytes = 2 * keys * Kind::row_bytes;
  static constexpr int kept_start = (in_registers ? 1 : 2) * stage_bytes;
  static constexpr int kept_bytes = teams * rows * Kind::row_bytes;
  static constexpr int exchange_bytes = warps * rows * keys * 4;

  template <int kept_tensors>
  static LaunchShape shape(const char* name, cudaStream_t stream, const Attention& attention) {
    constexpr int shared_bytes = std::max(2 * stage_bytes, kept_start + kept_tensors * kept_bytes);
    static_assert(shared_bytes <= Kind::most_shared_bytes);
    const dim3 grid(attention.heads.query_heads * (tile_tokens / rows / teams), attention.qkv.rows / tile_tokens);
    return {name, stream, grid, threads, shared_bytes};
  }
};

template <int team_rows>
using WideQueryTiling = QueryTiling<WideHead, team_rows, fragment_rows, Kept::in_registers, 1, 2 * WideHead::parts>;

/// A warp's queries. The teams of a block take the same tokens in different heads of a group where they can, and so
/// need the same keys.
template <class Tiling>
class QueryWarp {
 public:
  using Kind = typename Tiling::Kind;
  using OwnRows = KeptRows<Kind, Tiling::rows, Tiling::in_registers>;
  using Scores = Sums<Kind, Tiling::rows, Tiling::keys>;
  using Result = Sums<Kind, Tiling::rows, Kind::width>;

  PPTRAIN_DEVICE QueryWarp(const AttentionInput& input, const Rows<const int32_t>& tile_order) : input_(input) {
    // A key head's share of the tile is numbered by token and then by head, and its late tokens go first.
    const int blocks = tile_tokens / Tiling::rows / Tiling::teams * input.group;
    const auto block = static_cast<int>(blockIdx.x);
    const int first_share = (blocks - 1 - block % blocks) * Tiling::teams;
    const int tile = uniform(tile_order.data[blockIdx.y]) * tile_tokens;
    const auto first_query_of = [&](int share) { return tile + (first_share + share) / input.group * Tiling::rows; };
    warp_ = uniform(warp());
    key_head_ = uniform(block / blocks);
    head = uniform(key_head_ * input.group + (first_share + team()) % input.group);
    first_ = uniform(first_query_of(team()));
    end_key_ = uniform(first_query_of(Tiling::teams - 1) + Tiling::rows);
    block_first_ = first_query_of(0);
  }

  PPTRAIN_DEVICE int query(int row) const { return first_ + Scores::row_in_warp(row); }

  template <class T>
  PPTRAIN_DEVICE HeadRows<T> own_rows(const Rows<T>& tensor) const {
    return HeadRows<T>(tensor, first_, head, input_.head_size).from_column(first_column());
  }
  PPTRAIN_DEVICE OwnRows start_loading(int index, const Rows<const Half>& tensor) const {
    const uint32_t kept = start_of_shared() + Tiling::kept_start + index * Tiling::kept_bytes;
    return {kept + team() * Tiling::rows * Kind::row_bytes + 2 * first_column(), own_rows(tensor),
            start_of_shared() + 2 * Tiling::stage_bytes + index * Tiling::exchange_bytes};
  }

  /// Commits the kept rows' copies too.
  PPTRAIN_DEVICE void start_loading_first_keys() {
    // Turns are counted back from the diagonal, so that only one of them crosses it.
    const int turns = (end_key_ - uniform(input_.first_key(block_first_)) + Tiling::keys - 1) / Tiling::keys;
    first_key_ = end_key_ > turns * Tiling::keys ? end_key_ - turns * Tiling::keys : 0;
    start_loading_keys(start_of_shared(), first_key_);
    some_see_from_ = uniform(input_.first_key(first_));
    all_see_from_ = uniform(input_.first_key(first_ + Tiling::rows - 1));
  }

  /// Calls `use(masked scores, keys, values)` for each turn in which the warp's queries see a key.
  template <class Use>
  PPTRAIN_DEVICE void stream_keys(const OwnRows& queries, const Use& use) const {
    uint32_t stage = 0;
    for (int key = first_key_; key < end_key_; key += Tiling::keys, stage ^= Tiling::stage_bytes) {
      await_copies();
      __syncthreads();  // this stage has arrived, and nobody still uses the other
      const int next = key + Tiling::keys;
      if (next < end_key_) start_loading_keys(start_of_shared() + (stage ^ Tiling::stage_bytes), next);
      // Teams add up their products at a barrier, so none of them skips a turn.
      if (Kind::parts == 1 && (key >= first_ + Tiling::rows || next <= some_see_from_)) continue;
      const HeadTile<Kind> keys{start_of_shared() + stage + 2 * first_column()};
      Scores scores = queries.template scores<Tiling::keys>(input_, keys);
      if (next - 1 > first_ || key < all_see_from_) {
#pragma unroll
        for (int row = 0; row < Scores::own_rows; ++row) {
          const int reach = input_.reach(query(row));
          scores.mask(row, query(row) - reach - key, reach);
        }
      }
      use(scores, keys, values_in(keys.address));
    }
  }

  PPTRAIN_DEVICE void store(Result& result, float factor, const Rows<Half>& output, const OwnRows& queries) const {
    if (Tiling::in_registers) __syncthreads();  // the queries' tile is part of a stage
    result.store(own_rows(output), factor, queries.tile);
  }

  int head;

 private:
  PPTRAIN_DEVICE int team() const { return warp_ / Kind::parts; }
  PPTRAIN_DEVICE int first_column() const { return warp_ % Kind::parts * Kind::width; }
  static PPTRAIN_DEVICE HeadTile<Kind> values_in(uint32_t stage) { return {stage + Tiling::stage_bytes / 2}; }

  PPTRAIN_DEVICE void start_loading_keys(uint32_t stage, int key) const {
    const HeadRows<const Half> source(input_.qkv, key, input_.query_heads + key_head_, input_.head_size);
    const auto to_values = static_cast<unsigned>(input_.key_heads * input_.head_size);
    if constexpr (Kind::parts > 1) {
      start_loading_wide_stage(stage, warp_, source, source.from_column(to_values));
    } else {
      HeadTile<Kind>{stage}.template start_loading<Tiling::keys, Tiling::threads>(source);
      values_in(stage).template start_loading<Tiling::keys, Tiling::threads>(source.from_column(to_values));
    }
    commit_copies();
  }

  const AttentionInput& input_;
  int warp_;
  int key_head_;
  int first_;
  int block_first_;
  int first_key_ = 0;  ///< of the block
  int end_key_;
  int some_see_from_ = 0;
  int all_see_from_ = 0;
};

}  // namespace pptrain::cuda
