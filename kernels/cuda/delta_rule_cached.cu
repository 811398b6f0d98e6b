// The delta rule for sampling, token by token. Half a warp keeps one value's column of a head's state.

#include "delta_rule_heads.cuh"

namespace pptrain::cuda::delta {
namespace {

constexpr int recurrence_threads = 128;

__global__ void recurrence_kernel(const GateInput gates, Rows<const int32_t> positions, int tokens, int key_heads,
                                  Rows<const Half> qkv, Rows<float> states, Rows<Half> read) {
  if (ptx::is_turing()) return;
  const auto head = static_cast<int>(blockIdx.y);
  const auto column = static_cast<int>((blockIdx.x * recurrence_threads + threadIdx.x) / head_lanes);
  const int first_key = lane() % head_lanes * vector_size;
  const int query_column = head / (gates.heads / key_heads) * head_size + first_key;
  const int value_column = head * head_size + column;
  const Place<float> cached = states[head] + (column * head_size + first_key);
  Vector state = positions.data[0] == 0 ? Vector{} : load(cached);
  for (int token = 0; token < tokens; ++token) {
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

/// A thread moves its channels up through all cached rows.
__global__ void keep_latest_inputs_kernel(Cells cells, int tokens, Rows<const Half> inputs, Rows<Half> cached) {
  const Cells::Cell cell = cells.mine();
  if (!cell.exists) return;
  for (int row = 0; row < taps - 1; ++row) {
    const int token = tokens + row - (taps - 1);
    store_bits(&cached[row][cell.column],
               load_bits(token < 0 ? &cached[row + tokens][cell.column] : &inputs[token][cell.column]));
  }
}

}  // namespace

void continue_sequence(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleCache& cache) {
  const auto tokens = static_cast<int>(rule.qkv.rows);
  launch(recurrence_kernel,
         {"continuing the delta rule", stream,
          dim3(head_size * head_lanes / recurrence_threads, rule.shape.value_heads), recurrence_threads},
         GateInput(rule), rule.positions, tokens, rule.shape.key_heads, rule.qkv, cache.states, rule.read);
  const Cells cells(1, cache.inputs.columns);
  launch(keep_latest_inputs_kernel, cells.shape("caching the convolution's inputs", stream), cells, tokens, rule.qkvz,
         cache.inputs);
}

}  // namespace pptrain::cuda::delta
