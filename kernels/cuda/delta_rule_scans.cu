// The two passes that go from chunk to chunk. A warp keeps 16 values' columns of the state, or of its gradient, in its
// accumulators. They must be the left factor of the products that follow, so everything here is transposed.

#include "delta_rule_chunks.cuh"

namespace pptrain::cuda::delta {
namespace {

constexpr int scan_warps = 4;
constexpr int scan_threads = scan_warps * warp_size;
constexpr int blocks_for_head = head_fragments / scan_warps;
/// The chunks are cut into spans, which run side by side.
constexpr int scan_spans = 2;

struct ScanStage {
  ChunkTile<head_size> queries;
  ChunkTile<head_size> keys;
  ChunkFactors factors;
};

struct ScanMemory {
  ScanStage stages[2];
  ChunkTile<scan_warps * edge> values;  ///< on their way in, and the results on their way out
};

using StateRows = Fragment[head_fragments];
using ChunkColumns = Left[chunk_fragments];

PPTRAIN_DEVICE int scanned_head() { return static_cast<int>(blockIdx.x / blocks_for_head); }
PPTRAIN_DEVICE int first_value_fragment() { return static_cast<int>(blockIdx.x % blocks_for_head) * scan_warps; }

/// Two spans share a chunk in which a sequence starts, so that what leaves it does not depend on what enters it. The
/// span that arrives there with the true state owns it, and the other only gets its first state from it.
PPTRAIN_DEVICE int span_border(const ChunkInput& input, int span) {
  if (span == scan_spans) return input.chunks - 1;
  const int token = input.chunks * span / scan_spans * chunk_tokens;
  return (token - input.positions.data[token]) / chunk_tokens;
}

/// Calls `body(chunk, stage, in, out, keeps)` for each chunk of the block's span, while the next one loads. `in` has
/// the warp's columns of `values`, transposed, and `out` takes its columns of `results`.
template <int step, class Body>
PPTRAIN_DEVICE void scan(const ChunkInput& input, const ChunkedHeads<const Half>& values,
                         const ChunkedHeads<Half>& results, bool keeps, const Body& body) {
  ScanMemory& memory = *shared_memory<ScanMemory>();
  const int head = scanned_head();
  const int key_head = head / input.group;
  const int column = first_value_fragment() * edge;
  const int own_warp = uniform_warp();
  const auto span = static_cast<int>(blockIdx.y);
  const int first = span_border(input, step > 0 ? span : span + 1);
  const int last = span_border(input, step > 0 ? span + 1 : span);
  const auto owns = [&](int chunk) { return chunk != first || span == (step > 0 ? 0 : scan_spans - 1); };
  const auto start_loading = [&](int chunk) {
    ScanStage& stage = memory.stages[chunk & 1];
    memory.values.start_loading<scan_threads>(values.at(chunk, head) + column, values.stride);
    start_copying<scan_threads>(stage.factors, input.records.at(chunk, head).factors);
    input.start_loading<scan_threads>(stage.queries, stage.keys, chunk, key_head);
  };

  start_loading(first);
  ChunkColumns in;
  ChunkColumns out = {};
  for (int chunk = first;; chunk += step) {
    await_tiles();
#pragma unroll
    for (int i = 0; i < chunk_fragments; ++i) in[i] = memory.values.left_transposed(i, own_warp);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < chunk_fragments; ++i) memory.values.set(i, own_warp, out[i]);
    __syncthreads();
    if (chunk != first && owns(chunk - step))
      memory.values.store<scan_threads>(results.at(chunk - step, head) + column, results.stride);
    const int remaining = (last - chunk) * step;
    if (remaining > 0) start_loading(chunk + step);
    if (remaining < 0) break;
    // Two copies of the body, so that neither has a branch.
    if (keeps && owns(chunk)) {
      body(chunk, memory.stages[chunk & 1], in, out, true);
    } else {
      body(chunk, memory.stages[chunk & 1], in, out, false);
    }
  }
}

/// state += rows x the 16 tokens of `tile` in fragment i
PPTRAIN_DEVICE void add_to_state(StateRows& state, const Left& rows, const ChunkTile<head_size>& tile, int i) {
#pragma unroll
  for (int d = 0; d < head_fragments; ++d) state[d].add_product(rows, tile.right(i, d));
}

__global__ void __launch_bounds__(scan_threads, 1)
    scan_forward_kernel(const ChunkInput input, const ChunkedHeads<const Half> values, const ChunkedHeads<Half> read,
                        bool has_backward) {
  if (ptx::is_turing()) return;
  const int own = first_value_fragment() + uniform_warp();
  StateRows state;
  scan<1>(input, values, read, has_backward,
          [&](int chunk, const ScanStage& stage, const ChunkColumns& in, ChunkColumns& out, bool keeps) {
            const ChunkGates& gates = stage.factors.gates;
            ChunkRecord& record = input.records.at(chunk, scanned_head());
            Fragment by_keys[chunk_fragments];
            Fragment by_queries[chunk_fragments];
#pragma unroll
            for (int d = 0; d < head_fragments; ++d) {
              const Left entering = state[d].rounded();
              if (keeps) record.entering.fragments[own][d][lane()] = entering;
#pragma unroll
              for (int i = 0; i < chunk_fragments; ++i) {
                by_keys[i].add_product(entering, stage.keys.right_transposed(i, d));
                by_queries[i].add_product(entering, stage.queries.right_transposed(i, d));
              }
              state[d].scale(gates.throughout());
            }
            ChunkColumns errors;
#pragma unroll
            for (int i = 0; i < chunk_fragments; ++i) {
              errors[i] =
                  (Fragment(in[i]) - by_keys[i].with_columns_scaled(in_fragment(gates.from_start, i))).rounded();
            }
#pragma unroll
            for (int i = 0; i < chunk_fragments; ++i) {
              Fragment updates;
              Fragment reads = by_queries[i].with_columns_scaled(in_fragment(gates.from_start, i), query_scale);
#pragma unroll
              for (int j = 0; j <= i; ++j) {
                updates.add_product(errors[j], stage.factors.to_updates.right_transposed(i, j));
                reads.add_product(errors[j], stage.factors.to_reads.right_transposed(i, j));
              }
              add_to_state(state, updates.with_columns_scaled(in_fragment(gates.to_end, i)).rounded(), stage.keys, i);
              out[i] = transposed(reads);
              if (keeps) record.updates.set(own, i, updates.rounded());
            }
          });
}

__global__ void __launch_bounds__(scan_threads, 1)
    scan_backward_kernel(const ChunkInput input, const ChunkedHeads<const Half> read_gradient,
                         const ChunkedHeads<Half> value_gradient, const ByChunk<ChunkState> leaving_gradients) {
  if (ptx::is_turing()) return;
  const int own = first_value_fragment() + uniform_warp();
  StateRows gradient;
  scan<-1>(input, read_gradient, value_gradient, true,
           [&](int chunk, const ScanStage& stage, const ChunkColumns& in, ChunkColumns& out, bool keeps) {
             const ChunkGates& gates = stage.factors.gates;
             Fragment by_keys[chunk_fragments];
#pragma unroll
             for (int d = 0; d < head_fragments; ++d) {
               const Left leaving = gradient[d].rounded();
               if (keeps) leaving_gradients.at(chunk, scanned_head()).fragments[own][d][lane()] = leaving;
#pragma unroll
               for (int i = 0; i < chunk_fragments; ++i)
                 by_keys[i].add_product(leaving, stage.keys.right_transposed(i, d));
               gradient[d].scale(gates.throughout());
             }
             Fragment of_values[chunk_fragments];
#pragma unroll
             for (int i = 0; i < chunk_fragments; ++i) {
               add_to_state(
                   gradient,
                   Fragment(in[i]).with_columns_scaled(in_fragment(gates.from_start, i), query_scale).rounded(),
                   stage.queries, i);
               const Left of_updates = by_keys[i].with_columns_scaled(in_fragment(gates.to_end, i)).rounded();
#pragma unroll
               for (int j = 0; j <= i; ++j) {
                 of_values[j].add_product(in[i], stage.factors.to_reads.right(i, j));
                 of_values[j].add_product(of_updates, stage.factors.to_updates.right(i, j));
               }
             }
#pragma unroll
             for (int i = 0; i < chunk_fragments; ++i) {
               add_to_state(gradient, of_values[i].with_columns_scaled(in_fragment(gates.from_start, i), -1).rounded(),
                            stage.keys, i);
               out[i] = transposed(of_values[i]);
             }
           });
}

LaunchShape scan_shape(const char* name, cudaStream_t stream, const DeltaRule& rule) {
  return {name, stream, dim3(rule.shape.value_heads * blocks_for_head, scan_spans), scan_threads, sizeof(ScanMemory)};
}

}  // namespace

void scan_forward(cudaStream_t stream, const DeltaRule& rule, bool has_backward) {
  launch(scan_forward_kernel, scan_shape("scanning the delta rule's chunks", stream, rule), ChunkInput(rule),
         values_in(rule, rule.qkv), rule.read, has_backward);
}

void scan_backward(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients) {
  launch(scan_backward_kernel, scan_shape("scanning the delta rule's chunks, backward", stream, rule), ChunkInput(rule),
         gradients.output, values_in(rule, gradients.qkv), {rule, gradients.scratch});
}

}  // namespace pptrain::cuda::delta
