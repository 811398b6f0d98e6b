// A chunk's gates, and its factors A and B. A block takes one value head of a chunk, and a warp 16 rows.

#include "delta_rule_chunks.cuh"

namespace pptrain::cuda::delta {
namespace {

constexpr int factor_threads = chunk_fragments * warp_size;
/// Nothing survives this, and a smaller one would only make the exponents, and so their rounding errors, large.
constexpr float least_log_decay = -40;
/// Its gradient divides by beta.
constexpr float least_beta = 1e-12F;

struct FactorMemory {
  ChunkTile<head_size> queries;
  ChunkTile<head_size> keys;
  // -L, rounded and with its remainder. On the diagonal stand the inverses of the fragments of I + L.
  Triangle high;
  Triangle low;
  alignas(16) float exponents[chunk_tokens];
  float betas[chunk_tokens];
  int positions[chunk_tokens];
};

/// Unlike fmaxf, it passes a NaN on.
PPTRAIN_DEVICE float at_least(float value, float least) { return value < least ? least : value; }

/// One warp, with two tokens a lane.
PPTRAIN_DEVICE void sum_decays(const ChunkInput& input, const GateInput& gate_input, int chunk, int head,
                               FactorMemory& memory, ChunkGates& gates) {
  const int first = 2 * lane();
  TokenGates own[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int token = chunk * chunk_tokens + first + n;
    own[n] = gate_input.at(token, head);
    memory.positions[first + n] = input.positions.data[token];
  }
  float steps[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const float beta = at_least(own[n].beta, least_beta);
    memory.betas[first + n] = beta;
    gates.beta_odds[first + n] = (1 - beta) * ptx::reciprocal(beta);
    gates.decay_slopes[first + n] =
        memory.positions[first + n] == 0 || own[n].log_decay < least_log_decay ? 0 : own[n].decay_slope;
    steps[n] = at_least(own[n].log_decay, least_log_decay) * log2_e;
  }
  const float sum = running_sum(steps[0] + steps[1]);
  memory.exponents[first] = sum - steps[1];
  memory.exponents[first + 1] = sum;
}

/// Padded against bank conflicts.
using InverseScratch = float[edge][edge + 4];

/// (I - N)^-1, where N is the part of `fragment` below the diagonal. A lane finds one row, by substitution in fp32.
PPTRAIN_DEVICE Fragment invert(Fragment fragment, InverseScratch& scratch) {
#pragma unroll
  for (int n = 0; n < Fragment::own; ++n) scratch[Fragment::row(n)][Fragment::column(n)] = fragment[n];
  __syncwarp();
  float row[edge];
#pragma unroll
  for (int column = 0; column < edge; ++column) row[column] = column == lane() % edge ? 1 : 0;
#pragma unroll
  for (int known = edge - 1; known > 0; --known) {
#pragma unroll
    for (int column = 0; column < known; ++column) row[column] += row[known] * scratch[known][column];
  }
  __syncwarp();
  if (lane() < edge) {
#pragma unroll
    for (int column = 0; column < edge; ++column) scratch[lane()][column] = row[column];
  }
  __syncwarp();
#pragma unroll
  for (int n = 0; n < Fragment::own; ++n) fragment[n] = scratch[Fragment::row(n)][Fragment::column(n)];
  return fragment;
}

/// The warp's rows of the two right-hand sides, which become the two solutions.
struct Equations {
  Fragment for_updates[chunk_fragments];  ///< I
  Fragment for_reads[chunk_fragments];    ///< P
};

/// Leaves L in shared memory.
PPTRAIN_DEVICE Equations set_up_equations(FactorMemory& memory, int i) {
  Equations equations;
  Fragment lower[chunk_fragments];
#pragma unroll
  for (int d = 0; d < head_fragments; ++d) {
    const Left own_keys = memory.keys.left(i, d);
    const Left own_queries = memory.queries.left(i, d);
#pragma unroll
    for (int j = 0; j < chunk_fragments; ++j) {
      const Right keys = memory.keys.right_transposed(j, d);
      lower[j].add_product(own_keys, keys);
      equations.for_reads[j].add_product(own_queries, keys);
    }
  }
  __syncwarp();  // from here on, the warp's rows of the queries are scratch
  auto& scratch = reinterpret_cast<InverseScratch&>(memory.queries.vectors[SwizzledRows<head_size>::index(i, 0, 0, 0)]);
#pragma unroll
  for (int j = 0; j < chunk_fragments; ++j) {
    if (j > i) break;
#pragma unroll
    for (int n = 0; n < Fragment::own; ++n) {
      const int row = edge * i + Fragment::row(n);
      const int column = edge * j + Fragment::column(n);
      const float decay = decay_between(memory.exponents, column, row, memory.positions[row]);
      lower[j][n] *= -memory.betas[row] * decay;
      equations.for_updates[j][n] = row == column ? 1 : 0;
      equations.for_reads[j][n] *= query_scale * decay;
    }
    if (j == i) lower[j] = invert(lower[j], scratch);
    memory.high.set(i, j, lower[j].rounded());
    memory.low.set(i, j, lower[j].remainder());
  }
  return equations;
}

/// One step of solving X (I + L) = `row` from the right. Fragment j is first finished by its inverse, with m = j, and
/// then taken out of each fragment m before it. Three products of rounded values and remainders give about 16 bits.
PPTRAIN_DEVICE void substitute(Fragment (&row)[chunk_fragments], int j, int m, const Right& high, const Right& low) {
  const Left own_high = row[j].rounded();
  const Left own_low = row[j].remainder();
  if (m == j) row[j] = {};
  row[m].add_product(own_low, high);
  row[m].add_product(own_high, low);
  row[m].add_product(own_high, high);
}

__global__ void __launch_bounds__(factor_threads, 4)
    factors_kernel(const ChunkInput input, const GateInput gate_input) {
  if (ptx::is_turing()) return;
  FactorMemory& memory = *shared_memory<FactorMemory>();
  const auto head = static_cast<int>(blockIdx.x);
  const auto chunk = static_cast<int>(blockIdx.y);
  const int i = uniform_warp();
  ChunkFactors& factors = input.records.at(chunk, head).factors;
  input.start_loading<factor_threads>(memory.queries, memory.keys, chunk, head / input.group);
  if (i == 0) sum_decays(input, gate_input, chunk, head, memory, factors.gates);
  await_tiles();
  if (const auto token = static_cast<int>(threadIdx.x); token < chunk_tokens) {
    constexpr int last = chunk_tokens - 1;
    factors.gates.exponents[token] = memory.exponents[token];
    factors.gates.from_start[token] = memory.positions[token] > token ? ptx::exp2(memory.exponents[token]) : 0;
    factors.gates.to_end[token] = decay_between(memory.exponents, token, last, memory.positions[last]);
  }
  Equations equations = set_up_equations(memory, i);
  __syncthreads();
#pragma unroll
  for (int j = chunk_fragments - 1; j >= 0; --j) {
    if (j > i) continue;
#pragma unroll
    for (int m = j; m >= 0; --m) {
      const Right high = memory.high.right(j, m);
      const Right low = memory.low.right(j, m);
      substitute(equations.for_updates, j, m, high, low);
      substitute(equations.for_reads, j, m, high, low);
    }
    const float* betas = in_fragment(memory.betas, j);
    factors.to_updates.set(i, j, equations.for_updates[j].with_columns_scaled(betas).rounded());
    factors.to_reads.set(i, j, equations.for_reads[j].with_columns_scaled(betas).rounded());
  }
}

}  // namespace

void find_factors(cudaStream_t stream, const DeltaRule& rule) {
  const ChunkInput input(rule);
  launch(factors_kernel,
         {"finding the delta rule's factors", stream, dim3(rule.shape.value_heads, input.chunks), factor_threads,
          sizeof(FactorMemory)},
         input, GateInput(rule));
}

}  // namespace pptrain::cuda::delta
