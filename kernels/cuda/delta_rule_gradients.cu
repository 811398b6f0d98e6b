// The gradients of the queries, the keys and the gates. With the states and their gradients known, chunks are
// independent. A block takes one key head of a chunk and goes through its value heads, so each sum has one owner.

#include "delta_rule_chunks.cuh"

namespace pptrain::cuda::delta {
namespace {

constexpr int gradient_warps = head_fragments;
constexpr int gradient_threads = gradient_warps * warp_size;

/// The terms of the gradient of each token's log decay.
struct DecayTerms {
  float later[gradient_warps][chunk_tokens];    ///< x, which counts for the token and all before it
  float earlier[gradient_warps][chunk_tokens];  ///< y, which counts for all after the token
  /// Z, from W and from M. A token in fragment i has i + 1 sums of rows, and then the negated sums of columns.
  float pairs[2][chunk_fragments + 1][chunk_tokens];
  float throughout[gradient_warps];
};

struct GradientMemory {
  ChunkTile<head_size> queries;
  ChunkTile<head_size> keys;
  ChunkTile<head_size> read_gradient;
  ChunkTile<head_size> value_gradient;
  ChunkUpdates updates;
  Triangle read_pairs;  ///< W
  Triangle key_pairs;   ///< M
  ChunkGates gates;
  int positions[chunk_tokens];
  DecayTerms terms;
};
static_assert(sizeof(GradientMemory) <= 99 * kibibyte);

/// A warp's 16 columns of dQ and dK.
struct KeyColumns {
  Fragment queries[chunk_fragments];
  Fragment keys[chunk_fragments];
};

/// One gate's gradients for the tokens of a chunk.
struct GateColumn {
  Half* first;
  int stride;

  PPTRAIN_DEVICE void set(int token, float gradient) const {
    const int offset = token * stride;
    store_one(Place<Half>{first + offset, false}, gradient);
  }
};

/// From each lane's share of its two rows.
PPTRAIN_DEVICE void store_row_sums(float* sums, const float (&shares)[2]) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float sum = reduce_lanes<4>(shares[side], Sum());
    if (lane() % 4 == 0) sums[Fragment::row(2 * side)] = sum;
  }
}

PPTRAIN_DEVICE void store_negated_column_sums(float* sums, const Fragment& fragment) {
#pragma unroll
  for (int column = 0; column < 4; ++column) {
    const int n = column % 2 + column / 2 * 4;
    float sum = fragment[n] + fragment[n + 2];
#pragma unroll
    for (int distance = 4; distance < warp_size; distance *= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
    if (lane() < 4) sums[Fragment::column(n)] = -sum;
  }
}

/// The diagonal of dV U^T is beta^2 times beta's gradient. Eight lanes have two of a fragment's diagonal each.
PPTRAIN_DEVICE void store_beta_gradients(const Fragment& products, const float* odds, int first,
                                         const GateColumn& gradients) {
  if (lane() / 8 != lane() % 4) return;
  const int token = first + lane() / 4;
  const bool is_odd = lane() / 4 % 2 == 1;
  gradients.set(token, (is_odd ? products[1] : products[0]) * odds[token]);
  gradients.set(token + 8, (is_odd ? products[7] : products[6]) * odds[token + 8]);
}

/// Fragment (i, j) of W or of M, and its share of Z.
PPTRAIN_DEVICE void find_pair_fragment(GradientMemory& memory, bool of_keys, int i, int j,
                                       const GateColumn& beta_gradients) {
  Fragment pairs;
  Fragment dots;
#pragma unroll
  for (int d = 0; d < head_fragments; ++d) {
    pairs.add_product((of_keys ? memory.value_gradient : memory.read_gradient).left(i, d), memory.updates.right(d, j));
    dots.add_product((of_keys ? memory.keys : memory.queries).left(i, d), memory.keys.right_transposed(j, d));
  }
  if (of_keys && i == j) store_beta_gradients(pairs, memory.gates.beta_odds, edge * i, beta_gradients);
  const float below_diagonal = of_keys ? -1 : query_scale;
  const float on_diagonal = of_keys ? 0 : query_scale;
  float row_sums[2] = {};
#pragma unroll
  for (int n = 0; n < Fragment::own; ++n) {
    const int row = edge * i + Fragment::row(n);
    const int column = edge * j + Fragment::column(n);
    pairs[n] *= (row == column ? on_diagonal : below_diagonal) *
                decay_between(memory.gates.exponents, column, row, memory.positions[row]);
    dots[n] = row == column ? 0 : pairs[n] * dots[n];
    row_sums[Fragment::side(n)] += dots[n];
  }
  (of_keys ? memory.key_pairs : memory.read_pairs).set(i, j, pairs.rounded());
  auto& sums = memory.terms.pairs[of_keys ? 1 : 0];
  store_negated_column_sums(in_fragment(sums[i + 1], j), dots);
  store_row_sums(in_fragment(sums[j], i), row_sums);
}

/// Four warps share the ten fragments of W and four those of M, in opposite order, so that each scheduler gets five.
PPTRAIN_DEVICE void find_pairs(GradientMemory& memory, int own, const GateColumn& beta_gradients) {
  constexpr int sharing = gradient_warps / 2;
  const bool of_keys = own >= sharing;
#pragma unroll 1
  for (int index = of_keys ? gradient_warps - 1 - own : own; index < 10; index += sharing) {
    const int i = int{index >= 1} + int{index >= 3} + int{index >= 6};
    find_pair_fragment(memory, of_keys, i, index - i * (i + 1) / 2, beta_gradients);
  }
}

/// The warp's 16 keys of the entering state and of the leaving state's gradient. No other warp needs them, so they do
/// not pass through shared memory.
struct StateKeys {
  Left entering[head_fragments];
  Left leaving_gradient[head_fragments];
};

/// All that passes through the state: Xq, Xk and Y.
PPTRAIN_DEVICE void add_state_terms(GradientMemory& memory, int own, const StateKeys& stored, KeyColumns& sums) {
  Right state[head_fragments];
  Right state_gradient[head_fragments];
  float product = 0;
#pragma unroll
  for (int d = 0; d < head_fragments; ++d) {
    const Fragment values(stored.entering[d]);
    const Fragment gradients(stored.leaving_gradient[d]);
#pragma unroll
    for (int n = 0; n < Fragment::own; ++n) product += values[n] * gradients[n];
    state[d] = to_right(stored.entering[d]);
    state_gradient[d] = to_right(stored.leaving_gradient[d]);
  }
  product = reduce_lanes<warp_size>(product, Sum());
  if (lane() == 0) memory.terms.throughout[own] = product * memory.gates.throughout();
#pragma unroll
  for (int i = 0; i < chunk_fragments; ++i) {
    Fragment read;
    Fragment erased;
    Fragment written;
#pragma unroll
    for (int d = 0; d < head_fragments; ++d) {
      read.add_product(memory.read_gradient.left(i, d), state[d]);
      erased.add_product(memory.value_gradient.left(i, d), state[d]);
      written.add_product(memory.updates.left_transposed(d, i), state_gradient[d]);
    }
    const Fragment queries(memory.queries.left(i, own));
    const Fragment keys(memory.keys.left(i, own));
    float later[2] = {};
    float earlier[2] = {};
#pragma unroll
    for (int n = 0; n < Fragment::own; ++n) {
      const int token = edge * i + Fragment::row(n);
      read[n] *= query_scale * memory.gates.from_start[token];
      erased[n] *= -memory.gates.from_start[token];
      written[n] *= memory.gates.to_end[token];
      sums.queries[i][n] += read[n];
      sums.keys[i][n] += erased[n] + written[n];
      later[Fragment::side(n)] += read[n] * queries[n] + erased[n] * keys[n];
      earlier[Fragment::side(n)] += written[n] * keys[n];
    }
    store_row_sums(in_fragment(memory.terms.later[own], i), later);
    store_row_sums(in_fragment(memory.terms.earlier[own], i), earlier);
  }
}

/// dQ += W K, and dK += W^T Q + (M + M^T) K.
PPTRAIN_DEVICE void add_pair_terms(const GradientMemory& memory, int own, KeyColumns& sums) {
  Right keys[chunk_fragments];
#pragma unroll
  for (int i = 0; i < chunk_fragments; ++i) {
    const Right queries = memory.queries.right(i, own);
    keys[i] = memory.keys.right(i, own);
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      sums.queries[i].add_product(memory.read_pairs.left(i, j), keys[j]);
      sums.keys[j].add_product(memory.read_pairs.left_transposed(i, j), queries);
      sums.keys[i].add_product(memory.key_pairs.left(i, j), keys[j]);
      sums.keys[j].add_product(memory.key_pairs.left_transposed(i, j), keys[i]);
    }
  }
}

/// One warp, with two tokens a lane.
PPTRAIN_DEVICE void store_decay_gradients(const DecayTerms& terms, float2 slopes, const GateColumn& gradients) {
  const int first = 2 * lane();
  float later[2] = {};
  float earlier[2] = {};
#pragma unroll
  for (int n = 0; n < 2; ++n) {
#pragma unroll
    for (int i = 0; i <= chunk_fragments; ++i) later[n] += terms.pairs[0][i][first + n] + terms.pairs[1][i][first + n];
#pragma unroll
    for (int owner = 0; owner < gradient_warps; ++owner) {
      later[n] += terms.later[owner][first + n];
      earlier[n] += terms.earlier[owner][first + n];
    }
  }
  float sum = running_sum<true>(later[0] + later[1]);
#pragma unroll
  for (const float share : terms.throughout) sum += share;
  const float before = __shfl_sync(all_lanes, running_sum(earlier[0] + earlier[1]), lane() - 1);
  if (lane() > 0) sum += before;
  gradients.set(first, sum * slopes.x);
  gradients.set(first + 1, (sum - later[0] + earlier[0]) * slopes.y);
}

__global__ void __launch_bounds__(gradient_threads, 1)
    chunk_gradients_kernel(const ChunkInput input, const ChunkedHeads<const Half> read_gradient,
                           const ChunkedHeads<const Half> value_gradient,
                           const ByChunk<const ChunkState> leaving_gradients,
                           const ChunkedHeads<Half> query_key_gradient, const ChunkedHeads<Half> gate_gradient) {
  if (ptx::is_turing()) return;
  GradientMemory& memory = *shared_memory<GradientMemory>();
  const auto key_head = static_cast<int>(blockIdx.x);
  const auto chunk = static_cast<int>(blockIdx.y);
  const int own = uniform_warp();
  const auto start_loading = [&](int head) {
    memory.read_gradient.start_loading<gradient_threads>(read_gradient.at(chunk, head), read_gradient.stride);
    memory.value_gradient.start_loading<gradient_threads>(value_gradient.at(chunk, head), value_gradient.stride);
    start_copying<gradient_threads>(memory.updates, input.records.at(chunk, head).updates);
    start_copying<gradient_threads>(memory.gates, input.records.at(chunk, head).factors.gates);
  };
  const auto gate_column = [&](int column) {
    return GateColumn{gate_gradient.at(chunk, 0) + column, gate_gradient.stride};
  };
  input.start_loading<gradient_threads>(memory.queries, memory.keys, chunk, key_head);
  start_loading(key_head * input.group);
  if (threadIdx.x < chunk_tokens)
    memory.positions[threadIdx.x] = input.positions.data[chunk * chunk_tokens + threadIdx.x];

  KeyColumns sums;
  for (int head = key_head * input.group, end = head + input.group; head < end; ++head) {
    await_tiles();
    StateKeys stored;
#pragma unroll
    for (int d = 0; d < head_fragments; ++d) {
      stored.entering[d] = input.records.at(chunk, head).entering.fragments[d][own][lane()];
      stored.leaving_gradient[d] = leaving_gradients.at(chunk, head).fragments[d][own][lane()];
    }
    find_pairs(memory, own, gate_column(head));
    add_state_terms(memory, own, stored, sums);
    const float2 slopes =
        reinterpret_cast<const float2*>(memory.gates.decay_slopes)[lane()];  // before the next head's arrive
    __syncthreads();
    if (head + 1 < end) start_loading(head + 1);
    add_pair_terms(memory, own, sums);
    if (own == 0) store_decay_gradients(memory.terms, slopes, gate_column(input.records.heads + head));
  }
  // No other warp still reads these columns.
#pragma unroll
  for (int i = 0; i < chunk_fragments; ++i) {
    memory.queries.set(i, own, sums.queries[i].rounded());
    memory.keys.set(i, own, sums.keys[i].rounded());
  }
  __syncthreads();
  memory.queries.store<gradient_threads>(query_key_gradient.at(chunk, key_head), query_key_gradient.stride);
  memory.keys.store<gradient_threads>(query_key_gradient.at(chunk, input.key_heads + key_head),
                                      query_key_gradient.stride);
}

}  // namespace

void find_chunk_gradients(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients) {
  const ChunkInput input(rule);
  launch(chunk_gradients_kernel,
         {"finding the delta rule's gradients", stream, dim3(input.key_heads, input.chunks), gradient_threads,
          sizeof(GradientMemory)},
         input, gradients.output, values_in(rule, gradients.qkv), {rule, gradients.scratch},
         gradients.qkv.column_range(0, 2 * rule.shape.key_width()), gradients.gates);
}

}  // namespace pptrain::cuda::delta
