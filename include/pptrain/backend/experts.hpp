#pragma once

// The operations of a mixture of experts. Each choice of an expert by a token is a row. Rows are sorted by expert, and
// within an expert by token. Their number is fixed, but only the device knows how many each expert has.

#include <cmath>
#include <cstring>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

namespace labels {
inline constexpr std::string_view routing = "routing";
inline constexpr std::string_view expert_matmul = "expert matmuls";
inline constexpr std::string_view expert_int8_matmul = "expert matmuls in int8";
inline constexpr std::string_view expert_lora = "expert LoRA";
inline constexpr std::string_view expert_gate = "expert gates";
inline constexpr std::string_view combine = "sums of experts";
}  // namespace labels

inline constexpr int most_chosen_experts = 32;
/// It is added to the chosen scores' sum, since all sigmoids may underflow.
inline constexpr float smallest_score_sum = 1e-20F;

/// Orders like the values, with NaN on top, so that it is chosen and reaches the loss. It is never 0.
PPTRAIN_SHARED uint32_t choice_key(float merit) {
  constexpr uint32_t sign = 0x80000000U;
  uint32_t bits = 0;
  memcpy(&bits, &merit, sizeof bits);
  return (bits & ~sign) > 0x7f800000U ? ~0U : bits > sign ? ~bits : bits | sign;
}

/// How logits become choices and weights. Its tensors are [1, experts] f32, and may be empty.
struct Router {
  bool sigmoid_scores = false;  ///< instead of a softmax
  bool normalizes = true;       ///< the chosen scores are divided by their sum
  float scale = 1;              ///< of the weights
  Tensor bias{};                ///< of the logits
  Tensor choice_bias{};         ///< of the scores, for choosing only
  Tensor expert_scales{};       ///< of the weights
};

/// Which row is which. Its tensors are dense, and i32 unless they are weights.
struct Routing {
  /// Grouped GEMMs cut each expert's rows into tiles of at most this many.
  static constexpr int tile_rows = 128;

  /// The size of the i32 `memory` that holds all of one but the choices.
  static int64_t size_for(int64_t tokens, int64_t chosen, int64_t experts);
  Routing(const Tensor& token_choices, const Tensor& memory, int64_t experts);

  int64_t tokens() const { return choices.rows; }
  int64_t rows() const { return choices.count(); }
  int64_t experts() const { return first_rows.columns - 1; }

  Tensor choices;         ///< [tokens, chosen]: the experts, best first, and of equals the lower
  Tensor tiles;           ///< in a form of the device's own
  Tensor choice_weights;  ///< [tokens, chosen]
  Tensor choice_rows;     ///< [tokens, chosen]
  Tensor row_tokens;      ///< [1, rows]
  Tensor row_experts;     ///< [1, rows]
  Tensor row_weights;     ///< [1, rows]
  Tensor first_rows;      ///< [1, experts + 1]
};

/// A recomputation keeps the choices of the forward pass, since the last bit of a logit could change them.
enum class Choices : uint8_t { make, keep };

/// Each expert's [outputs, inputs], one below the other. Both directions' absmax are expert after expert.
struct ExpertMatrices {
  FrozenMatrix stack;
  int64_t experts = 0;

  int64_t outputs() const { return stack.outputs() / experts; }
  int64_t inputs() const { return stack.inputs(); }
  int64_t width(Direction direction) const { return direction == Direction::forward ? outputs() : inputs(); }
  int64_t depth(Direction direction) const { return direction == Direction::forward ? inputs() : outputs(); }
  ExpertMatrices range(int64_t first, int64_t count) const;
};

/// What a tensor has a row for.
enum class RowPer : uint8_t { token, choice };

/// The input of a grouped GEMM.
struct ExpertInput {
  RowPer row_per;
  Tensor values;
  Tensor codes{};   ///< i8, shaped like the values. Empty unless the GEMM runs in int8.
  Tensor absmax{};  ///< [1, its rows] f32, after the Hadamard transform
};

/// low x (the row's expert's factor)^T. Both are empty without an adapter.
struct ExpertDelta {
  Tensor low{};     ///< [rows, rank]
  Tensor factor{};  ///< [experts * the result's columns, rank]
};

/// activation(min(gate, limit)) * (clamp(up, limit) + up_offset) * the row's weight
struct ExpertGate {
  Activation activation = silu;
  float limit = INFINITY;
  float up_offset = 0;
  Tensor bias{};  ///< [experts, 2 * width] f32, if it is still to be added to gate and up
};

/// A dense MLP's result, which counts times the sigmoid of its logit.
struct GatedResult {
  Tensor values{};
  Tensor logits{};  ///< [tokens, 1] f32
};

/// What a token's sum takes in. All but the rows may be empty.
struct Summands {
  Tensor rows;
  Tensor bias{};  ///< [experts, columns] f32; each row's counts times the row's weight
  Tensor residual{};
  GatedResult shared{};
};

/// The gradients that reach a router.
struct WeightGradients {
  Tensor by_row;  ///< [1, rows] f32
  Tensor bias{};  ///< as in Summands; then its share is still to be added, from the sum's gradient
  Tensor sum{};
};

/// Widths are multiples of block_size, and ranks of 8. On a GPU, activations are bf16.
class ExpertOperations {
 public:
  virtual ~ExpertOperations() = default;

  /// `logits` is [tokens, experts] f32. A token with a NaN among them still gets valid experts, and a weight of NaN.
  virtual void route(const Router& router, const Tensor& logits, Choices choices, const Routing& routing) = 0;
  /// `logit_gradients` may be wider than the logits, and is 0 there.
  virtual void route_backward(const Router& router, const Tensor& logits, const Routing& routing,
                              const WeightGradients& gradients, const Tensor& logit_gradients) = 0;

  /// Fills the codes from the values.
  virtual void quantize(const ExpertInput& input) = 0;
  virtual void measure_int8_absmax(const ExpertMatrices& weights, Direction direction) = 0;
  /// Forward: each row times its expert's matrix^T, plus the delta. Backward: times the matrix. Unless the weights are
  /// unquantized, `scratch` has room for those of one expert or more in the result's type.
  virtual void matmul(const Routing& routing, const ExpertInput& input, const ExpertMatrices& weights,
                      Direction direction, const ExpertDelta& delta, const Tensor& scratch, const Tensor& result) = 0;

  /// low = scale * each row x its expert's factor, which is [experts * the input's columns, rank]
  virtual void project(const Routing& routing, const ExpertInput& input, const Tensor& factor, float scale,
                       const Tensor& low) = 0;
  /// Adds each expert's rows^T x low to its part of `gradient`, which is f32 and shaped like such a factor.
  virtual void add_factor_gradient(const Routing& routing, const ExpertInput& input, const Tensor& low,
                                   const Tensor& gradient) = 0;

  /// Also fills the output's codes, if there are any.
  virtual void gate(const Routing& routing, const ExpertGate& gate, const Tensor& gate_up,
                    const ExpertInput& output) = 0;
  /// Replaces `gate_up` by its gradient, and fills its codes likewise. `weight_gradients` is [1, rows] f32.
  virtual void gate_backward(const Routing& routing, const ExpertGate& gate, const Tensor& output_gradient,
                             const ExpertInput& gate_up, const Tensor& weight_gradients) = 0;

  /// Adds up each token's rows in the order of its choices. `sum` may be the residual's memory.
  virtual void combine(const Routing& routing, const Summands& summands, const Tensor& sum) = 0;
  /// Replaces the values by their gradient. `logit_gradients` is [tokens, 1].
  virtual void shared_gate_backward(const GatedResult& shared, const Tensor& sum_gradient,
                                    const Tensor& logit_gradients) = 0;
};

}  // namespace pptrain
