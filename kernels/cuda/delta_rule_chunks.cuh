#pragma once

// What the kernels of the chunked rule hand to each other. Capital letters are the matrices of docs/delta-rule.md.

#include "delta_rule_fragments.cuh"
#include "tiles.cuh"

namespace pptrain::cuda::delta {

/// For each token of a chunk.
struct alignas(16) ChunkGates {
  float exponents[chunk_tokens];     ///< of 2, for the decay since the chunk's start
  float from_start[chunk_tokens];    ///< that decay, or 0 if the token's sequence began in this chunk
  float to_end[chunk_tokens];        ///< the decay until the chunk's end, or 0 if another sequence begins first
  float beta_odds[chunk_tokens];     ///< (1 - beta) / beta
  float decay_slopes[chunk_tokens];  ///< 0 where the decay has no effect

  /// How much of the entering state leaves the chunk.
  PPTRAIN_DEVICE float throughout() const { return from_start[chunk_tokens - 1]; }
};

/// All of a chunk that does not depend on the state.
struct ChunkFactors {
  Triangle to_updates;  ///< A
  Triangle to_reads;    ///< B
  ChunkGates gates;
};

/// A state or its gradient, transposed: [value fragment][key fragment][lane].
struct ChunkState {
  Left fragments[head_fragments][head_fragments][warp_size];
};

/// U, transposed: [values, tokens].
using ChunkUpdates = FragmentMatrix<PackedFragments<head_fragments, false>>;

struct ChunkRecord {
  ChunkFactors factors;
  ChunkState entering;
  ChunkUpdates updates;
};
static_assert(sizeof(ChunkRecord) == chunk_tokens * DeltaRuleShape::gpu_record_bytes);
static_assert(sizeof(ChunkState) == chunk_tokens * DeltaRuleShape::gpu_scratch_bytes);
static_assert(sizeof(ChunkFactors) % 128 == 0, "the tile behind them must start at bank 0");

/// A tensor whose rows are heads side by side.
template <class T>
struct ChunkedHeads {
  ChunkedHeads(const Tensor& tensor) : data(Rows<T>(tensor).data), stride(static_cast<int>(tensor.stride)) {}

  PPTRAIN_DEVICE T* at(int chunk, int head) const {
    return data + (int64_t{chunk} * stride * chunk_tokens + int64_t{head} * head_size);
  }

  T* data;
  int stride;
};

/// One T for each chunk and value head.
template <class T>
struct ByChunk {
  ByChunk(const DeltaRule& rule, const Tensor& bytes)
      : data(reinterpret_cast<T*>(Rows<uint8_t>(bytes).data)), heads(rule.shape.value_heads) {
    expect(
        rule.qkv.rows % chunk_tokens == 0 && bytes.bytes() >= rule.qkv.rows / chunk_tokens * heads * int64_t{sizeof(T)},
        "whole chunks, and room for each");
  }

  PPTRAIN_DEVICE T& at(int chunk, int head) const { return data[chunk * heads + head]; }

  T* data;
  int heads;
};

/// What every chunked kernel reads.
struct ChunkInput {
  explicit ChunkInput(const DeltaRule& rule)
      : positions(rule.positions),
        queries_and_keys(rule.qkv.column_range(0, 2 * rule.shape.key_width())),
        records(rule, rule.records),
        chunks(static_cast<int>(rule.qkv.rows / chunk_tokens)),
        key_heads(rule.shape.key_heads),
        group(rule.shape.group()) {}

  template <int threads>
  PPTRAIN_DEVICE void start_loading(ChunkTile<head_size>& queries, ChunkTile<head_size>& keys, int chunk,
                                    int key_head) const {
    keys.start_loading<threads>(queries_and_keys.at(chunk, key_heads + key_head), queries_and_keys.stride);
    queries.start_loading<threads>(queries_and_keys.at(chunk, key_head), queries_and_keys.stride);
  }

  Rows<const int32_t> positions;
  ChunkedHeads<const Half> queries_and_keys;
  ByChunk<ChunkRecord> records;
  int chunks;
  int key_heads;
  int group;
};

inline Tensor values_in(const DeltaRule& rule, const Tensor& qkv) {
  return qkv.column_range(2 * rule.shape.key_width(), rule.shape.value_width());
}

/// D: the decay from token `earlier` to token `later`, which has that position. It is 0 unless they are in this order
/// in one sequence. So a restart is a mask, and costs the exponents no precision.
PPTRAIN_DEVICE float decay_between(const float* exponents, int earlier, int later, int position) {
  return static_cast<unsigned>(later - earlier) <= static_cast<unsigned>(position)
             ? ptx::exp2(exponents[later] - exponents[earlier])
             : 0;
}

/// Over the lanes up to the calling one or, in reverse, from it on.
template <bool in_reverse = false>
PPTRAIN_DEVICE float running_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int source = in_reverse ? lane() + distance : lane() - distance;
    const float other = __shfl_sync(all_lanes, value, source);
    if (in_reverse ? source < warp_size : source >= 0) value += other;
  }
  return value;
}

/// The shuffle tells the compiler that all lanes agree.
PPTRAIN_DEVICE int uniform_warp() { return __shfl_sync(all_lanes, warp(), 0); }

}  // namespace pptrain::cuda::delta
