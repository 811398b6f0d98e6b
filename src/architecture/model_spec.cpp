#include "pptrain/architecture/model_spec.hpp"

#include "pptrain/base/error.hpp"

namespace pptrain {

ModelSpec::ModelSpec(ModelEnds ends, const std::vector<LayerSpec>& layers, bool is_multimodal)
    : ModelEnds(std::move(ends)), multimodal(is_multimodal) {
  const char* adapter_prefix =
      multimodal ? "base_model.model.model.language_model.layers" : "base_model.model.model.layers";
  tensors.add({tensor_names::embedding, vocabulary, hidden});
  for (const LayerSpec& spec : layers) {
    tensors.add_layer(layer_count(), spec, hidden, adapter_prefix);
    kind_of_layer.push_back(static_cast<int>(std::ranges::find(kinds, spec) - kinds.begin()));
    if (kind_of_layer.back() == std::ssize(kinds)) kinds.push_back(spec);
  }
  tensors.add_norm(no_layer, final_norm, hidden);
  tensors.add({tensor_names::head, vocabulary, hidden});
}

std::vector<RopeSpec> ModelSpec::ropes() const {
  std::vector<RopeSpec> distinct;
  for (const LayerSpec& kind : kinds) {
    const auto* attention = std::get_if<AttentionSpec>(&kind.mixer);
    if (attention && attention->rope && std::ranges::count(distinct, *attention->rope) == 0)
      distinct.push_back(*attention->rope);
  }
  return distinct;
}

ModelSpec quantized(ModelSpec spec, Quantization format) {
  if (std::ranges::count(spec.merged_onto, format) > 0) {
    refuse(
        "model.path is a merge of an adapter onto {0} weights, and quantizing it to {0} again would round that adapter "
        "away. Use the original model with lora.init_from = the adapter, or set model.quantization = \"{1}\"",
        name_of(format), std::ranges::count(spec.merged_onto, Quantization::int8) == 0 ? "int8" : "none");
  }
  if (spec.prequantized && format != Quantization::nf4) {
    refuse(
        R"(model.quantization must be "nf4", since the checkpoint is stored so. Set it, or use the original checkpoint)");
  }
  for (const MatmulSpec& matmul : spec.tensors.matmuls()) {
    if (matmul.inputs % block_size == 0) continue;
    if (spec.stored_in_mxfp4 && matmul.experts > 0)
      refuse("the model has experts {} wide, and MXFP4 needs multiples of 64. Use a checkpoint in bf16", matmul.inputs);
    if (format == Quantization::none) continue;
    refuse("the model has a layer {} wide, and quantizing needs multiples of 64. Set model.quantization = \"none\"",
           matmul.inputs);
  }
  spec.tensors.set_format(format);
  // No other format holds these values exactly in less memory.
  if (spec.stored_in_mxfp4) spec.tensors.set_experts_format(Quantization::mxfp4);
  return spec;
}

}  // namespace pptrain
