// The delta rule for generation, token by token.

#include "decoding_cache.cuh"
#include "delta_rule_heads.cuh"

namespace pptrain::cuda::delta {
namespace {

constexpr int recurrence_threads = 128;

/// Half a warp takes one head of one token.
__global__ void convolve_cached_kernel(Cells cells, int prompt_rows, int normalized_columns, Rows<const Half> inputs,
                                       const CachedTokens cache, Rows<const float> weights, Rows<Half> qkv) {
  if (ptx::is_turing()) return;
  const Cells::Cell cell = cells.mine();
  const int token = cell.exists ? static_cast<int>(cell.row) : 0;  // whole warps must reach the shuffles
  const int position = cache.positions.data[token];
  Vector sum{};
#pragma unroll
  for (int back = 0; back < taps; ++back) {
    if (back > position) continue;
    const Half* row =
        back == 0 || token < prompt_rows ? inputs[token - back].address : cache.row_of(token, position - back).address;
    sum = sum +
          load_bf16(row + cell.column) * make_vector([&](int i) { return weights[cell.column + i][taps - 1 - back]; });
  }
  const Vector activated = silu_of(sum);
  const float factor = inverse_length(activated);
  if (cell.exists)
    store_bf16(&qkv[token][cell.column],
               static_cast<int>(cell.column) < normalized_columns ? activated * factor : activated);
}

/// The rows of each of a pass's sequences.
struct SequenceRuns {
  Rows<const int32_t> positions;
  Rows<const int32_t> packed_positions;
  Rows<const int32_t> sequences;
  Rows<const int32_t> last_rows;
};

/// Half a warp keeps one value's column of a head's state.
__global__ void recurrence_kernel(const GateInput gates, const SequenceRuns runs, int key_heads, Rows<const Half> qkv,
                                  Rows<float> states, Rows<Half> read) {
  if (ptx::is_turing()) return;
  const int last = runs.last_rows.data[blockIdx.z];
  const int first = last - runs.packed_positions.data[last];
  const auto head = static_cast<int>(blockIdx.y);
  const auto column = static_cast<int>((blockIdx.x * recurrence_threads + threadIdx.x) / head_lanes);
  const int first_key = lane() % head_lanes * vector_size;
  const int query_column = head / (gates.heads / key_heads) * head_size + first_key;
  const int value_column = head * head_size + column;
  const Place<float> cached = states[runs.sequences.data[last] * gates.heads + head] + (column * head_size + first_key);
  Vector state = runs.positions.data[first] == 0 ? Vector{} : load(cached);
  for (int token = first; token <= last; ++token) {
    const TokenGates own = gates.at(token, head);
    const Vector query = load_bf16(&qkv[token][query_column]);
    const Vector key = load_bf16(&qkv[token][key_heads * head_size + query_column]);
    const float value = load_one(qkv[token] + (2 * key_heads * head_size + value_column));
    state = state * exponential(own.log_decay);
    state = state + key * (own.beta * (value - dot_head(state, key)));
    const float result = query_scale * dot_head(state, query);
    if (first_key == 0) store_one(read[token] + value_column, result);
  }
  store(cached, state);
}

}  // namespace

void continue_sequences(cudaStream_t stream, const DeltaRule& rule, const DecodedRows& rows,
                        const DeltaRuleCache& cache) {
  const Cells cells(rule.qkv);
  launch(convolve_cached_kernel, cells.shape("convolving from the cache", stream), cells,
         static_cast<int>(rows.prompt_rows), static_cast<int>(2 * rule.shape.key_width()), rule.qkvz,
         {rows, cache.inputs}, rule.weights.convolution, rule.qkv);
  launch(recurrence_kernel,
         {"continuing the delta rule", stream,
          dim3(head_size * head_lanes / recurrence_threads, rule.shape.value_heads, rows.last_rows.columns),
          recurrence_threads},
         GateInput(rule), {rows.positions, rows.packed_positions, rows.sequences, rows.last_rows}, rule.shape.key_heads,
         rule.qkv, cache.states, rule.read);
}

}  // namespace pptrain::cuda::delta
