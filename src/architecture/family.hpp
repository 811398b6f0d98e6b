#pragma once

#include "config_fields.hpp"

namespace pptrain {

/// A layer of attention and an MLP, while a family describes it. It starts as Llama's.
struct DenseLayer {
  /// `config` has this layer's own values, where layers differ.
  DenseLayer(const Json& config, int layer_index, int layer_count);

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
  bool parallel = false;
};

enum class TokenizerChoice : uint8_t {
  named,      ///< the class that the files name, or else the family's
  of_family,  ///< whatever the files name
};

/// How a model_type differs from Llama.
struct Family {
  std::string_view model_type;
  std::string_view defaults = "{}";  ///< transformers' values for fields that the config leaves out
  void (*describe_layer)(const Json& config, DenseLayer& layer);
  void (*describe_ends)(const Json& config, ModelEnds& ends) = nullptr;
  std::string_view gguf_architecture;
  std::string_view tokenizer_class{};  ///< empty for the one that reads tokenizer.json as it is
  TokenizerChoice tokenizer_choice = TokenizerChoice::named;
};

std::span<const Family> families();

}  // namespace pptrain
