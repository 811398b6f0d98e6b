// The convolution, SiLU and the L2 norms. A block takes one head of 64 tokens, and half a warp one token at a time.
// The block asks for all its rows at once, so that enough loads are in flight, and each tap reads them from shared
// memory.

#include "delta_rule_heads.cuh"
#include "tiles.cuh"

namespace pptrain::cuda::delta {
namespace {

constexpr int convolved_rows = 64;
constexpr int halo = taps - 1;
constexpr int convolution_threads = 128;
constexpr int rows_at_once = convolution_threads / head_lanes;

struct ConvolutionMemory {
  alignas(16) Half inputs[halo + convolved_rows][head_size];
  int positions[convolved_rows];
};

struct ConvolutionGradientMemory {
  ConvolutionMemory forward;
  alignas(16) Half gradients[convolved_rows][head_size];
};

struct ConvolutionInput {
  explicit ConvolutionInput(const DeltaRule& rule)
      : positions(rule.positions),
        inputs(rule.qkvz.column_range(0, rule.shape.qkv_width())),
        weights(rule.weights.convolution),
        tokens(static_cast<int>(rule.qkv.rows)),
        normalized_heads(2 * rule.shape.key_heads),
        heads(normalized_heads + rule.shape.value_heads) {}

  Rows<const int32_t> positions;
  Rows<const Half> inputs;
  Rows<const float> weights;
  int tokens;
  int normalized_heads;
  int heads;
};

/// A thread's eight channels. Rows count from the block's first token. Those outside the tensors are not loaded,
/// and reach no result.
class Channels {
 public:
  PPTRAIN_DEVICE Channels(const ConvolutionInput& input, ConvolutionMemory& memory, int first_token)
      : column(static_cast<int>(blockIdx.x) * head_size + in_head()),
        is_normalized(static_cast<int>(blockIdx.x) < input.normalized_heads),
        memory_(memory) {
    for (int row = first_row(); row < halo + convolved_rows; row += rows_at_once) {
      const int token = first_token + row - halo;
      if (token >= 0 && token < input.tokens) start_loading(memory.inputs[row], input.inputs, token);
    }
    if (const int token = first_token + static_cast<int>(threadIdx.x); threadIdx.x < convolved_rows) {
      memory.positions[threadIdx.x] = token < input.tokens ? input.positions.data[token] : 0;
    }
#pragma unroll
    for (int i = 0; i < vector_size; ++i) {
      const float4 own = *reinterpret_cast<const float4*>(input.weights[column + i].address);
      by_distance_[0][i] = own.w, by_distance_[1][i] = own.z, by_distance_[2][i] = own.y, by_distance_[3][i] = own.x;
    }
  }

  static PPTRAIN_DEVICE int in_head() { return static_cast<int>(threadIdx.x % head_lanes) * vector_size; }
  static PPTRAIN_DEVICE int first_row() { return static_cast<int>(threadIdx.x / head_lanes); }

  PPTRAIN_DEVICE void start_loading(Half* head, const Rows<const Half>& source, int row) const {
    ptx::copy_async(head + in_head(), &source[row][column]);
  }

  PPTRAIN_DEVICE Vector convolved(int row) const {
    Vector sum{};
#pragma unroll
    for (int back = 0; back < taps; ++back) {
      if (back <= memory_.positions[row])
        sum = sum + by_distance_[back] * load_bf16(memory_.inputs[halo + row - back] + in_head());
    }
    return sum;
  }

  PPTRAIN_DEVICE Vector input_gradient(const Half (*gradients)[head_size], int row) const {
    Vector sum{};
#pragma unroll
    for (int ahead = 0; ahead < taps; ++ahead) {
      if (ahead <= memory_.positions[row + ahead])
        sum = sum + by_distance_[ahead] * load_bf16(gradients[row + ahead] + in_head());
    }
    return sum;
  }

  int column;
  bool is_normalized;

 private:
  const ConvolutionMemory& memory_;
  Vector by_distance_[taps];
};

__global__ void __launch_bounds__(convolution_threads) convolve_kernel(const ConvolutionInput input, Rows<Half> qkv) {
  if (ptx::is_turing()) return;
  const auto first_token = static_cast<int>(blockIdx.y) * convolved_rows;
  const Channels own(input, *shared_memory<ConvolutionMemory>(), first_token);
  await_tiles();
  for (int row = Channels::first_row(); row < convolved_rows; row += rows_at_once) {
    Vector result = silu_of(own.convolved(row));
    if (own.is_normalized) result = result * inverse_length(result);
    if (first_token + row < input.tokens) store_bf16(&qkv[first_token + row][own.column], result);
  }
}

/// An input's gradient needs those of the tokens after it, so the last rows of a block only serve the others.
__global__ void __launch_bounds__(convolution_threads)
    convolve_backward_kernel(const ConvolutionInput input, Rows<const Half> qkv_gradient, Rows<Half> input_gradient) {
  if (ptx::is_turing()) return;
  ConvolutionGradientMemory& memory = *shared_memory<ConvolutionGradientMemory>();
  const auto first_token = static_cast<int>(blockIdx.y) * (convolved_rows - halo);
  const Channels own(input, memory.forward, first_token);
  for (int row = Channels::first_row(); row < convolved_rows; row += rows_at_once) {
    if (first_token + row < input.tokens) own.start_loading(memory.gradients[row], qkv_gradient, first_token + row);
  }
  await_tiles();
  for (int row = Channels::first_row(); row < convolved_rows; row += rows_at_once) {
    const Vector sum = own.convolved(row);
    Vector gradient = load_bf16(memory.gradients[row] + Channels::in_head());
    if (own.is_normalized) {
      const Vector activated = silu_of(sum);
      const float factor = inverse_length(activated);
      gradient = (gradient + activated * (-dot_head(gradient, activated) * factor * factor)) * factor;
    }
    store_bf16(memory.gradients[row] + Channels::in_head(), gradient * silu_slope(sum));
  }
  __syncthreads();
  for (int row = Channels::first_row(); row < convolved_rows - halo && first_token + row < input.tokens;
       row += rows_at_once) {
    store_bf16(&input_gradient[first_token + row][own.column], own.input_gradient(memory.gradients, row));
  }
}

}  // namespace

void convolve(cudaStream_t stream, const DeltaRule& rule) {
  const ConvolutionInput input(rule);
  launch(convolve_kernel,
         {"convolving", stream, dim3(input.heads, divide_up(input.tokens, convolved_rows)), convolution_threads,
          sizeof(ConvolutionMemory)},
         input, rule.qkv);
}

void convolve_backward(cudaStream_t stream, const DeltaRule& rule, const DeltaRuleGradients& gradients) {
  const ConvolutionInput input(rule);
  launch(convolve_backward_kernel,
         {"convolving, backward", stream, dim3(input.heads, divide_up(input.tokens, convolved_rows - halo)),
          convolution_threads, sizeof(ConvolutionGradientMemory)},
         input, gradients.qkv, gradients.qkvz.column_range(0, rule.shape.qkv_width()));
}

}  // namespace pptrain::cuda::delta
