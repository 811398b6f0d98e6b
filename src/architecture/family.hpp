#pragma once

#include "config_fields.hpp"

namespace pptrain {

inline constexpr int most_layers = 1024;

/// A layer while a family describes it. It starts as Llama's.
struct LayerDraft {
  /// `config` has this layer's own values, where layers differ.
  LayerDraft(const Json& config, int layer_index, int layer_count);

  int64_t hidden() const { return attention.qkv.inputs; }
  LayerSpec finished() const;
  /// Those of attention and the MLP.
  template <class Change>
  void for_each_norm(const Change& change) {
    for (BranchNorms* norms : {&attention.norms, &mlp.norms}) {
      change(norms->input);
      if (norms->output) change(*norms->output);
    }
    if (!attention.head_norms) return;
    change(attention.head_norms->queries);
    change(attention.head_norms->keys);
  }

  int index;
  int count;  ///< of the model's layers
  AttentionSpec attention;
  MlpSpec mlp;
  std::optional<DeltaRuleSpec> delta_rule;  ///< replaces attention
  std::optional<ExpertsSpec> experts;       ///< replaces the MLP
  bool parallel = false;
  std::string output_scale;
};

enum class TokenizerChoice : uint8_t {
  named,      ///< the class that the files name, or else the family's
  of_family,  ///< whatever the files name
};

/// How a model_type differs from Llama.
struct Family {
  std::string_view model_type;
  std::string_view defaults = "{}";  ///< transformers' values for fields that the config leaves out
  /// Rewrites the config, defaults included, where the family has its own way to say something.
  void (*prepare_config)(Json& config) = nullptr;
  void (*describe_layer)(const Json& config, LayerDraft& layer);
  void (*describe_ends)(const Json& config, ModelEnds& ends) = nullptr;
  bool overflows_fp16 = false;
  std::string_view gguf_architecture;
  std::string_view tokenizer_class{};  ///< empty for the one that reads tokenizer.json as it is
  TokenizerChoice tokenizer_choice = TokenizerChoice::named;
};

std::span<const Family> dense_families();
std::span<const Family> expert_families();
std::span<const Family> qwen3_5_families();
std::span<const Family> gemma4_families();

}  // namespace pptrain
