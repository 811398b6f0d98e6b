// The gated norm of each head that the delta rule has read. Half a warp takes a head.

#include "delta_rule_heads.cuh"

namespace pptrain::cuda::delta {
namespace {

struct GatedNorm {
  explicit GatedNorm(const DeltaRule& rule)
      : cells(rule.read),
        read(rule.read),
        gates(rule.qkvz.column_range(rule.shape.qkv_width(), rule.shape.value_width())),
        weights(rule.weights.head_norm),
        epsilon(rule.weights.epsilon) {}

  /// Threads past the last cell still take part in the shuffles.
  template <class T>
  static PPTRAIN_DEVICE Vector load_cell(const Rows<T>& tensor, const Cells::Cell& cell) {
    return cell.exists ? load_bf16(&tensor[cell.row][cell.column]) : Vector{};
  }
  PPTRAIN_DEVICE Vector weight(const Cells::Cell& cell) const { return load(weights[0] + cell.column % head_size); }
  PPTRAIN_DEVICE float inverse_rms(const Vector& head) const {
    return rsqrtf(dot_head(head, head) / head_size + epsilon);
  }

  Cells cells;
  Rows<const Half> read;
  Rows<const Half> gates;
  Rows<const float> weights;
  float epsilon;
};

__global__ void gate_heads_kernel(const GatedNorm norm, Rows<Half> output) {
  if (ptx::is_turing()) return;
  const Cells::Cell cell = norm.cells.mine();
  const Vector read = GatedNorm::load_cell(norm.read, cell);
  const Vector gate = GatedNorm::load_cell(norm.gates, cell);
  const Vector result = read * norm.weight(cell) * silu_of(gate) * norm.inverse_rms(read);
  if (cell.exists) store_bf16(&output[cell.row][cell.column], result);
}

__global__ void gate_heads_backward_kernel(const GatedNorm norm, Rows<const Half> output_gradient,
                                           Rows<Half> read_gradient, Rows<Half> gate_gradient) {
  if (ptx::is_turing()) return;
  const Cells::Cell cell = norm.cells.mine();
  const Vector read = GatedNorm::load_cell(norm.read, cell);
  const Vector gate = GatedNorm::load_cell(norm.gates, cell);
  const Vector weighted = GatedNorm::load_cell(output_gradient, cell) * norm.weight(cell);
  const float factor = norm.inverse_rms(read);
  const Vector normalized = read * factor;
  const Vector gradient = weighted * silu_of(gate);
  const float along = dot_head(gradient, normalized) / head_size;
  if (!cell.exists) return;
  store_bf16(&read_gradient[cell.row][cell.column], (gradient + normalized * -along) * factor);
  store_bf16(&gate_gradient[cell.row][cell.column], weighted * normalized * silu_slope(gate));
}

}  // namespace

void gate_heads(cudaStream_t stream, const DeltaRule& rule) {
  const GatedNorm norm(rule);
  launch(gate_heads_kernel, norm.cells.shape("gating the delta rule's heads", stream), norm, rule.output);
}

void gate_heads_backward(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients) {
  const GatedNorm norm(rule);
  launch(gate_heads_backward_kernel, norm.cells.shape("gating the delta rule's heads, backward", stream), norm,
         gradients.output, gradients.output,
         gradients.qkvz.column_range(rule.shape.qkv_width(), rule.shape.value_width()));
}

}  // namespace pptrain::cuda::delta
