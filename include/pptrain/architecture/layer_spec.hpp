#pragma once

// A decoder layer as plain values. Names are relative to the layer, so that layers of one kind compare equal.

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

/// One linear layer of the checkpoint.
struct Projection {
  std::string name;       ///< "self_attn.q_proj"
  std::string gguf_name;  ///< "attn_q"
  int64_t outputs = 0;
  /// If set, llama.cpp interleaves the two halves of each head of this size.
  int gguf_head_size = 0;

  bool operator==(const Projection&) const = default;
};

/// Projections that read the same input, stacked into one matmul.
struct LinearSpec {
  std::string label;  ///< for messages
  int64_t inputs = 0;
  std::vector<Projection> projections;
  bool has_bias = false;
  float output_scale = 1;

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

  bool operator==(const HeadNorms&) const = default;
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

  bool operator==(const AttentionSpec&) const = default;
};

struct MlpSpec {
  BranchNorms norms;
  LinearSpec gate_up;
  LinearSpec down;
  Activation activation = silu;

  bool operator==(const MlpSpec&) const = default;
};

/// A new block is one more alternative here, with its tensors in tensor_table.cpp and its passes in src/model.
using MixerSpec = std::variant<AttentionSpec>;
using FeedForwardSpec = std::variant<MlpSpec>;

struct LayerSpec {
  MixerSpec mixer;
  FeedForwardSpec feed_forward;
  bool parallel = false;  ///< the feed-forward block reads the layer's input, and not the mixer's result

  bool operator==(const LayerSpec&) const = default;
};

}  // namespace pptrain
