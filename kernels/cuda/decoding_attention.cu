// Attention of one query to its sequence's cache. A warp takes up to eight query heads that share a key head, as an
// MMA's columns, and a part of the keys, 16 at a time. Keys and values go from memory straight into registers. A second
// kernel joins the parts.
//
// Lane 4 g + t has the keys g and g + 8, and the heads 2 t and 2 t + 1. Of each 32 columns, it loads 8 t to 8 t + 7.

#include "attention_input.cuh"
#include "decoding_cache.cuh"

namespace pptrain::cuda {
namespace {

constexpr int heads_at_once = 8;
constexpr int keys_at_once = 16;
constexpr int chunk_columns = 4 * vector_size;

/// A row for each token, head and part: the weighted values, and after them the reference and the total of the weights.
struct AttentionParts {
  PPTRAIN_DEVICE Place<float> of(int token, int head, int part) const {
    return rows[((token - first_token) * heads + head) * count + part];
  }

  Rows<float> rows;
  int first_token;
  int heads;
  int count;
};

/// Over the eight lanes that have the same heads.
template <class Combine>
PPTRAIN_DEVICE float reduce_keys(float value, Combine combine) {
#pragma unroll
  for (int distance = 4; distance < warp_size; distance *= 2)
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
  return value;
}

template <int chunks, bool is_f16>
class CacheWalk {
 public:
  explicit PPTRAIN_DEVICE CacheWalk(const AttentionInput& input) : input_(input) {}

  /// Each pointer is to the lane's first column. Only the keys that `exist` count.
  PPTRAIN_DEVICE void add_keys(const Half* query, const Half* const (&keys)[2], const bool (&exist)[2]) {
    float scores[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const uint4 own = load_chunk(query, chunk);
      const uint4 upper = load_chunk(keys[0], chunk);
      const uint4 lower = load_chunk(keys[1], chunk);
      mma<is_f16>(scores, {upper.x, lower.x, upper.y, lower.y}, own.x, own.y);
      mma<is_f16>(scores, {upper.z, lower.z, upper.w, lower.w}, own.z, own.w);
    }
    weigh(scores, exist);
    const uint32_t first = ptx::transpose(pack(scores[0], scores[1], is_f16));
    const uint32_t second = ptx::transpose(pack(scores[2], scores[3], is_f16));
    const int to_values = input_.key_heads * input_.head_size;
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const uint4 upper = load_chunk(keys[0] + to_values, chunk);
      const uint4 lower = load_chunk(keys[1] + to_values, chunk);
      mma<is_f16>(sums_[2 * chunk],
                  {ptx::transpose(upper.x), ptx::transpose(upper.y), ptx::transpose(lower.x), ptx::transpose(lower.y)},
                  first, second);
      mma<is_f16>(sums_[2 * chunk + 1],
                  {ptx::transpose(upper.z), ptx::transpose(upper.w), ptx::transpose(lower.z), ptx::transpose(lower.w)},
                  first, second);
    }
  }

  /// Of the lane's first or second head.
  PPTRAIN_DEVICE void write(int side, bool exists, Place<float> part) const {
    const float total = reduce_keys(totals_[side], Sum());
    if (!exists) return;
#pragma unroll
    for (int word = 0; word < 4 * chunks; ++word) {
      const int column = word / 4 * chunk_columns + lane() / 8 * vector_size + word % 4 * 2 + lane() / 4 % 2;
      if (column < input_.head_size) part[column] = sums_[word / 2][word % 2 * 2 + side];
    }
    if (lane() >= 4) return;
    part[input_.head_size] = references_[side];
    part[input_.head_size + 1] = total;
  }

 private:
  PPTRAIN_DEVICE uint4 load_chunk(const Half* head, int chunk) const {
    const int first = chunk * chunk_columns;
    return first + lane() % 4 * vector_size < input_.head_size ? load_bits(head + first) : uint4{};
  }

  /// Turns products into weights of 2^(exponent - reference).
  PPTRAIN_DEVICE void weigh(float (&scores)[4], const bool (&exist)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float score = input_.squash_factor == 0 ? scores[i] : input_.squashed(scores[i]);
      scores[i] = exist[i / 2] ? score * input_.score_to_exponent : -INFINITY;
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float grown = reduce_keys(fmaxf(references_[side], fmaxf(scores[side], scores[2 + side])), Max());
      const float shrink = ptx::exp2(references_[side] - grown);
      references_[side] = grown;
      scores[side] = ptx::exp2(scores[side] - grown);
      scores[2 + side] = ptx::exp2(scores[2 + side] - grown);
      totals_[side] = totals_[side] * shrink + scores[side] + scores[2 + side];
#pragma unroll
      for (int i = 0; i < 4 * chunks; ++i) sums_[i / 2][i % 2 * 2 + side] *= shrink;
    }
  }

  const AttentionInput& input_;
  float references_[2] = {least_exponent, least_exponent};
  float totals_[2] = {};  ///< of the lane's own keys
  float sums_[2 * chunks][4] = {};
};

template <int chunks, bool is_f16>
__global__ void __launch_bounds__(warp_size, chunks > 4 ? 8 : 12)
    attend_to_cache_kernel(const AttentionInput input, const CachedTokens cache, const AttentionParts parts) {
  if (!is_f16 && ptx::is_turing()) return;  // it has no bf16
  const int token = parts.first_token + static_cast<int>(blockIdx.z);
  const auto part = static_cast<int>(blockIdx.y);
  const int key_head = static_cast<int>(blockIdx.x) % input.key_heads;
  const int first_head = key_head * input.group + static_cast<int>(blockIdx.x) / input.key_heads * heads_at_once;
  const int last_head = (key_head + 1) * input.group - 1;
  const int seen = Min()(cache.positions.data[token] + 1, cache.capacity);
  const int column = lane() % 4 * vector_size;
  const Half* query = &input.qkv[token][Min()(first_head + lane() / 4, last_head) * input.head_size + column];
  const Half* keys = &cache.row_of(token, 0)[key_head * input.head_size + column];

  CacheWalk<chunks, is_f16> walk(input);
#pragma unroll 1
  for (int first = part * keys_at_once; first < seen; first += parts.count * keys_at_once) {
    // Past the end the last key repeats, since a weight of 0 would not hide a NaN.
    const int key = first + lane() / 4;
    const auto row = [&](int index) { return keys + Min()(index, seen - 1) * cache.rows.stride; };
    walk.add_keys(query, {row(key), row(key + 8)}, {key < seen, key + 8 < seen});
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int head = first_head + lane() % 4 * 2 + side;
    walk.write(side, head <= last_head, parts.of(token, Min()(head, last_head), part));
  }
}

/// Rows from `end_token` on are cleared.
__global__ void join_attention_parts_kernel(Cells cells, const AttentionInput input, const AttentionParts parts,
                                            int end_token, Rows<Half> output) {
  const Cells::Cell cell = cells.mine();
  if (!cell.exists) return;
  const int token = parts.first_token + static_cast<int>(cell.row);
  if (token >= end_token) return store(output[token] + cell.column, {});
  const int head = static_cast<int>(cell.column) / input.head_size;
  float reference = fmaxf(input.sink(head), least_exponent);
#pragma unroll 8
  for (int part = 0; part < parts.count; ++part)
    reference = fmaxf(reference, parts.of(token, head, part)[input.head_size]);
  float total = ptx::exp2(input.sink(head) - reference);
  Vector sum{};
#pragma unroll 4
  for (int part = 0; part < parts.count; ++part) {
    const Place<float> own = parts.of(token, head, part);
    const float factor = ptx::exp2(own[input.head_size] - reference);
    total += factor * own[input.head_size + 1];
    sum = sum + load(own + cell.column % input.head_size) * factor;
  }
  store(output[token] + cell.column, sum * (1 / total));
}

auto cache_walk_kernel(int head_size, bool is_f16) {
  expect(head_size <= (is_f16 ? 256 : wide_head_size), "heads that have kernels");
  if (head_size <= 64) return is_f16 ? attend_to_cache_kernel<2, true> : attend_to_cache_kernel<2, false>;
  if (head_size <= 128) return is_f16 ? attend_to_cache_kernel<4, true> : attend_to_cache_kernel<4, false>;
  if (head_size <= 256) return is_f16 ? attend_to_cache_kernel<8, true> : attend_to_cache_kernel<8, false>;
  return attend_to_cache_kernel<16, false>;
}

}  // namespace

void CudaDecoding::attend(const Attention& attention, const DecodedRows& rows, const SequenceCache& cache) {
  constexpr int64_t warps_per_processor = 12;
  constexpr int64_t most_parts = 32;
  const HeadShape& heads = attention.heads;
  const AttentionInput input(attention);
  const int64_t head_sets = heads.key_heads * divide_up(heads.group(), heads_at_once);
  const int64_t warps = std::max<int64_t>(rows.count() - rows.prompt_rows, 1) * head_sets;
  const int64_t part_count = std::min({divide_up(warps_per_processor * backend_.gpu().processors, warps),
                                       divide_up(cache.capacity, 2 * int64_t{keys_at_once}), most_parts});
  const int64_t part_width = heads.size + vector_size;
  const int64_t at_once =
      std::min<int64_t>(backend_.workspace().columns / (heads.query_heads * part_count * part_width), UINT16_MAX);
  for (int64_t first = rows.prompt_rows; first < attention.output.rows; first += at_once) {
    const int64_t tokens = std::clamp<int64_t>(rows.count() - first, 0, at_once);
    const AttentionParts parts{backend_.workspace().reshaped(tokens * heads.query_heads * part_count, part_width),
                               static_cast<int>(first), heads.query_heads, static_cast<int>(part_count)};
    if (tokens > 0) {
      launch(cache_walk_kernel(heads.size, attention.qkv.type == DType::f16),
             {"attending to the cache", backend_.stream(), dim3(head_sets, part_count, tokens), warp_size}, input,
             {rows, cache}, parts);
    }
    const Cells cells(std::min(at_once, attention.output.rows - first), heads.query_width());
    launch(join_attention_parts_kernel, cells.shape("joining attention's parts", backend_.stream()), cells, input,
           parts, static_cast<int>(rows.count()), attention.output);
  }
}

}  // namespace pptrain::cuda
