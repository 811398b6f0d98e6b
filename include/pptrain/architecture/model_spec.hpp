#pragma once

#include "pptrain/architecture/tensor_table.hpp"
#include "pptrain/base/files.hpp"

namespace pptrain {

/// What a model has besides its layers.
struct ModelEnds {
  int hidden = 0;
  int vocabulary = 0;  ///< added tokens may raise it past the rows in the table of tensors
  NormSpec final_norm;
  bool tied_embeddings = false;
  float embedding_scale = 1;
  float logit_scale = 1;
  float logit_cap = 0;
};

/// A model as plain values: a list of layers, which may differ, and the table of their tensors.
struct ModelSpec : ModelEnds {
  ModelSpec(ModelEnds ends, const std::vector<LayerSpec>& layers, bool is_multimodal);

  int layer_count() const { return static_cast<int>(kind_of_layer.size()); }
  const LayerSpec& layer(int index) const { return kinds[kind_of_layer[index]]; }
  /// The values of one token that pass from layer to layer, and so between stages.
  int64_t stream_width() const { return hidden; }
  /// Those of all layers, each once.
  std::vector<RopeSpec> ropes() const;
  /// A block's scale is one of its weights, so their type holds it exactly, unless it was itself quantized.
  DType scale_type() const { return prequantized || stored_in_fp8 ? DType::f32 : stored_type; }

  std::vector<LayerSpec> kinds;  ///< the layers that differ
  std::vector<int> kind_of_layer;
  TensorTable tensors;

  std::string_view model_type;  ///< of the text model
  std::string_view gguf_architecture;
  bool overflows_fp16 = false;   ///< its activations do, so it needs bf16 or fp32
  int skipped_layers = 0;        ///< after the last; the checkpoint has them for predicting further tokens
  bool multimodal;               ///< the text model is one part of the checkpoint
  bool prequantized = false;     ///< by bitsandbytes
  bool stored_in_mxfp4 = false;  ///< the routed experts are
  bool stored_in_fp8 = false;
  std::array<int64_t, 2> fp8_block{};  ///< the rows and columns that share a scale; zeros if a whole tensor does
  DType stored_type = DType::bf16;     ///< of the weights in the checkpoint
  /// The formats whose rounded values the weights stay close to, because adapters were merged onto those.
  std::vector<Quantization> merged_onto;
};

/// The field of config.json that holds ModelSpec::merged_onto. transformers keeps it when it saves the model.
inline constexpr const char* merged_onto_field = "pptrain_merged_onto";

/// From the text of a Hugging Face config.json, in the layout of transformers 4 or 5. No weight is quantized yet.
ModelSpec parse_model_spec(std::string_view config_json);
ModelSpec read_model_spec(const fs::path& config_json);
/// With the projections' weights in `format`. Refuses one that the model cannot be stored in.
ModelSpec quantized(ModelSpec spec, Quantization format);

/// The class that AutoTokenizer takes for such a model, if its files name `named`. Empty if it reads tokenizer.json as
/// it is.
std::string tokenizer_class_for(std::string_view model_type, std::string named);

}  // namespace pptrain
