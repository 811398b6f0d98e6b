#pragma once

// Traits that several families share.

#include "family.hpp"

namespace pptrain {

void read_attention_bias(const Json& config, LayerDraft& layer);
/// Whether this layer is of the type `other` instead of "full_attention". `by_default` says so, unless the config lists
/// the layers' types.
bool has_layer_type(const Json& config, const LayerDraft& layer, const char* other, bool by_default);
/// Returns whether this layer is a sliding one.
bool read_window(const Json& config, LayerDraft& layer, bool by_default);
void read_window_of_all_layers(const Json& config, LayerDraft& layer);
void add_head_norms(LayerDraft& layer);
/// For some families llama.cpp pairs neighbouring columns in RoPE, and orders the rows of q and k to suit.
void interleave_in_gguf(LayerDraft& layer);
void require_whole_rope(const LayerDraft& layer);
void require_llama_arithmetic(const Json& config, const LayerDraft& layer);

/// GELU, and a norm before and after each block.
void use_gemma_blocks(const Json& config, LayerDraft& layer);
void use_gemma_ends(const Json& config, ModelEnds& ends);

/// The config's fields that hold the sizes of a mixture of experts.
struct ExpertFields {
  const char* count;
  const char* width;
  const char* chosen = "num_experts_per_tok";
};
/// Puts experts in the place of the MLP, with its norms and its activation. `module` has their weights.
ExpertsSpec& use_experts(const Json& config, LayerDraft& layer, const ExpertFields& fields,
                         const std::string& module = "mlp.experts");
SharedExpertSpec shared_expert(const std::string& module, int64_t hidden, int64_t width);

}  // namespace pptrain
