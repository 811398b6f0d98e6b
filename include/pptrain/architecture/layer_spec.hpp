#pragma once

// A decoder layer as plain values. Names are relative to the layer, so that layers of one kind compare equal. Each
// name finds its row of the tensor table with LayerPlacement::tensor, and an empty one means that there is no such
// tensor. Shapes and row orders are those that the loader delivers, whatever the checkpoint has.

#include <optional>
#include <string>
#include <variant>

#include "pptrain/architecture/rope_spec.hpp"
#include "pptrain/backend/operations.hpp"

namespace pptrain {

struct NormSpec {
  std::string name;  ///< "input_layernorm"
  float epsilon = 0;
  bool centered = false;  ///< a LayerNorm without bias, and no RMSNorm
  float weight_offset = 0;
  int rows = 1;  ///< more if each head has weights of its own

  bool operator==(const NormSpec&) const = default;
};

/// Some checkpoints mix the two halves of a projection's outputs, in runs of rows that take turns. The device has the
/// halves apart: in the weights, the bias and the adapter.
struct RowOrder {
  int64_t run = 0;            ///< 0 if the device has the checkpoint's order
  bool swaps_halves = false;  ///< the checkpoint's first run belongs to the device's second half

  /// Where the checkpoint has the device's `row`. Each expert has `outputs` rows, and keeps them together.
  int64_t stored_row(int64_t row, int64_t outputs) const;
  bool operator==(const RowOrder&) const = default;
};

/// One linear layer of the checkpoint.
struct Projection {
  std::string name;       ///< "self_attn.q_proj"
  std::string gguf_name;  ///< "attn_q"
  int64_t outputs = 0;
  /// If set, llama.cpp interleaves the two halves of each head of this size.
  int gguf_head_size = 0;
  RowOrder order{};

  bool operator==(const Projection&) const = default;
};

/// Projections that read the same input, stacked into one matmul.
struct LinearSpec {
  std::string label;  ///< for messages
  int64_t inputs = 0;
  std::vector<Projection> projections;
  bool has_bias = false;
  float output_scale = 1;
  /// If set, there is one projection, and each of this many experts has its own. The weights are then one matrix of
  /// [experts * outputs, inputs], expert after expert, and the bias is [experts, outputs].
  int experts = 0;
  bool stored_transposed = false;  ///< unless it is quantized, the checkpoint has [experts, inputs, outputs]

  int64_t outputs() const;
  bool operator==(const LinearSpec&) const = default;
};

/// The norms around a block, whose result is added to the residual stream.
struct BranchNorms {
  NormSpec input;
  std::optional<NormSpec> output{};

  bool operator==(const BranchNorms&) const = default;
};

/// Norms of each query and key head, before RoPE.
struct HeadNorms {
  NormSpec queries;
  NormSpec keys;
  bool normalizes_values = false;  ///< each value head too, with the keys' epsilon and a weight of 1

  bool operator==(const HeadNorms&) const = default;
};

/// Queries are multiplied by 1 + beta * ln(1 + floor(position / period)), counting positions within the example.
struct QueryScale {
  double beta = 0;
  int64_t period = 0;

  bool operator==(const QueryScale&) const = default;
};

struct AttentionSpec {
  BranchNorms norms;
  HeadShape heads;
  LinearSpec qkv;
  LinearSpec output;
  std::optional<RopeSpec> rope;
  double score_scale = 0;
  float score_cap = 0;
  int window = no_window;
  std::optional<HeadNorms> head_norms{};
  std::optional<QueryScale> query_scale{};
  std::string sinks{};  ///< [1, query heads]: one more score in each head's softmax, which is neither scaled nor capped
  /// `qkv` first gives a gate for each column of the queries, and then Q, K and V. The gate's sigmoid multiplies
  /// attention's result before `output`. Gates and queries are one projection.
  bool has_output_gate = false;
  /// `qkv` gives only Q and K, and V is K as it was before its norm and RoPE.
  bool values_from_keys = false;

  bool operator==(const AttentionSpec&) const = default;
};

/// The gated delta rule. With x the normalized input, a token of one value head does this to its state S:
///   S *= exp(-exp(decay_log) * softplus(decay_weights . x + decay_bias))
///   S += sigmoid(beta_weights . x) * k (v - S^T k)^T
/// and gives head_norm(S^T q) * SiLU(z). Before that, Q, K and V pass the convolution and SiLU. Each head of Q and K is
/// then divided by sqrt(its sum of squares + 1e-6), and Q also by sqrt(key_size).
struct DeltaRuleSpec {
  BranchNorms norms;
  int key_heads = 0;    ///< of Q and of K
  int value_heads = 0;  ///< value head h uses key head h / (value_heads / key_heads)
  int key_size = 0;
  int value_size = 0;
  LinearSpec qkvz;  ///< two projections: all Q, all K and all V, and then the gate Z, which is as wide as V
  LinearSpec output;
  /// [qkv_width(), convolution_taps], causal and without a bias. The last column is the current token's.
  std::string convolution;
  int convolution_taps = 0;
  std::string beta_weights;   ///< [value heads, hidden], neither quantized nor adapted
  std::string decay_weights;  ///< the same
  std::string decay_bias;     ///< [1, value heads]
  std::string decay_log;      ///< [1, value heads]
  NormSpec head_norm;         ///< [1, value_size], shared by all heads

  int64_t key_width() const { return int64_t{key_heads} * key_size; }
  int64_t value_width() const { return int64_t{value_heads} * value_size; }
  int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  bool operator==(const DeltaRuleSpec&) const = default;
};

struct MlpSpec {
  BranchNorms norms;
  LinearSpec gate_up;
  LinearSpec down;
  Activation activation = silu;

  bool operator==(const MlpSpec&) const = default;
};

/// Chooses each token's experts, and the weights of their results. It is neither quantized nor adapted.
struct RouterSpec {
  std::string name;  ///< [experts, hidden]
  int chosen = 0;    ///< experts for each token
  bool has_bias = false;
  bool sigmoid_scores = false;  ///< instead of a softmax over all experts
  bool normalizes = true;       ///< the chosen scores are divided by their sum
  float output_scale = 1;       ///< multiplies the weights after that
  std::string choice_bias{};    ///< [1, experts]: added to the scores for choosing, but not for the weights
  std::string expert_scales{};  ///< [1, experts]: each multiplies its expert's weight at the end
  /// If set, the router reads the block's input through this norm, and not what the experts read.
  std::optional<NormSpec> norm{};
  float logit_scale = 1;  ///< only without a bias, so it can be multiplied into the router's weights

  bool operator==(const RouterSpec&) const = default;
};

/// A dense MLP beside the routed experts. It has their activation.
struct SharedExpertSpec {
  LinearSpec gate_up;
  LinearSpec down;
  /// [1, hidden], neither quantized nor adapted: the sigmoid of this times the MLP's input multiplies its result.
  std::string gate{};
  /// If set, it reads the block's input through this input norm, and not what the routed experts read. Its result
  /// passes the output norm before the two are added.
  std::optional<BranchNorms> norms{};

  bool operator==(const SharedExpertSpec&) const = default;
};

/// A mixture of experts. An expert gives down(activation(gate) * (up + up_offset)), biases included, and the router's
/// weight multiplies that.
struct ExpertsSpec {
  BranchNorms norms;  ///< the output norm is of the sum of the routed and the shared result
  RouterSpec router;
  LinearSpec gate_up;  ///< within each expert, all gate rows and then all up rows; they share LoRA's A
  LinearSpec down;
  Activation activation = silu;
  /// If set, gate is first capped at this from above and up on both sides, with no gradient beyond.
  float limit = 0;
  float up_offset = 0;
  std::optional<NormSpec> routed_norm{};  ///< of the weighted sum of the routed experts' results
  std::optional<SharedExpertSpec> shared{};

  int count() const { return gate_up.experts; }
  int64_t width() const { return down.inputs; }
  bool operator==(const ExpertsSpec&) const = default;
};

/// A new block is one more alternative here, with its tensors in tensor_table.cpp and its passes in src/model.
using MixerSpec = std::variant<AttentionSpec, DeltaRuleSpec>;
using FeedForwardSpec = std::variant<MlpSpec, ExpertsSpec>;

struct LayerSpec {
  MixerSpec mixer;
  FeedForwardSpec feed_forward;
  bool parallel = false;       ///< the feed-forward block reads the layer's input, and not the mixer's result
  std::string output_scale{};  ///< [1, 1]: multiplies the layer's whole output, the residual stream included

  bool operator==(const LayerSpec&) const = default;
};

}  // namespace pptrain
