// adapter_config.json, so that PEFT adapts just what the adapter has.

#include <fmt/ranges.h>

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/base/json.hpp"
#include "stored_names.hpp"

namespace pptrain {
namespace {

struct PeftTargets {
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
};

void add_target(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

PeftTargets list_peft_targets(const ModelSpec& model, const AdapterSpec& adapter, ExpertsForm form,
                              bool has_all_layers) {
  // Beside experts, PEFT takes a bare "gate_proj" to mean theirs too.
  const bool needs_paths = model.tensors.has_experts() && !model.multimodal && form == ExpertsForm::fused;
  PeftTargets targets;
  for (const TensorSpec& weight : model.tensors.all()) {
    if (!adapter.adapts(weight)) continue;
    const std::string path = weight.module().substr(fmt::format("model.layers.{}.", weight.layer).size());
    if (weight.experts == 0) {
      add_target(targets.modules, needs_paths ? path : weight.projection->target);
    } else if (form == ExpertsForm::fused) {
      // layers_to_transform does not apply to parameters.
      add_target(targets.parameters, has_all_layers ? path : fmt::format("layers.{}.{}", weight.layer, path));
    } else {
      for (const std::string& name : expert_projections(weight))
        add_target(targets.modules, as_published("." + name, model).substr(1));
    }
  }
  return targets;
}

/// Plain names would match the layers of the vision tower too.
std::string text_model_pattern(const std::vector<int>& layers, const std::vector<std::string>& modules) {
  return fmt::format(R"(.*language_model\.layers\.({})\..*\.({}))", fmt::join(layers, "|"), fmt::join(modules, "|"));
}

/// A plain list stands for the embedding, and for a head that is tied to it.
Json token_indices(const ModelSpec& model, const AdapterSpec& adapter) {
  const std::vector<int32_t>& inputs = adapter.tokens_in(TokenTable::embedding);
  const std::vector<int32_t>& outputs = adapter.tokens_in(TokenTable::head);
  if (model.tied_embeddings || outputs.empty()) return inputs;
  Json lists{{"lm_head", outputs}};
  if (!inputs.empty()) lists["embed_tokens"] = inputs;
  return lists;
}

}  // namespace

std::string adapter_config_text(const ModelFiles& base, const ModelSpec& model, const AdapterSpec& adapter,
                                ExpertsForm form) {
  std::vector<int> layers;
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    if (adapter.covers(layer)) layers.push_back(layer);
  }
  const bool has_all_layers = std::ssize(layers) == model.layer_count();
  const auto [modules, parameters] = list_peft_targets(model, adapter, form, has_all_layers);
  const bool listed = !has_all_layers && !model.multimodal && !modules.empty();
  const Json targets = model.multimodal && !modules.empty() ? Json(text_model_pattern(layers, modules)) : Json(modules);
  const bool whole_alpha = adapter.alpha == std::floor(adapter.alpha);  // some readers want an integer
  Json config{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base.name()},
              {"revision", base.revision().empty() ? Json() : Json(base.revision())},
              {"r", adapter.rank},
              {"lora_alpha", whole_alpha ? Json(std::llround(adapter.alpha)) : Json(adapter.alpha)},
              {"lora_dropout", adapter.dropout},
              {"target_modules", targets},
              {"layers_to_transform", listed ? Json(layers) : Json()},
              {"use_rslora", adapter.rslora},
              {"use_dora", adapter.dora},
              {"bias", "none"},
              {"fan_in_fan_out", false},
              {"inference_mode", true}};
  if (!parameters.empty()) config["target_parameters"] = parameters;
  if (adapter.has_tokens()) config["trainable_token_indices"] = token_indices(model, adapter);
  return config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace pptrain
