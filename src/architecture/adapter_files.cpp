#include "pptrain/architecture/adapter_files.hpp"

#include <fmt/ranges.h>

#include <set>

#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

AdapterSpec to_adapter_spec(const Json& config) {
  if (field(config, "peft_type") != "LORA") refuse("peft_type is not \"LORA\". Start from a LoRA adapter");
  for (const char* variant : {"use_qalora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication",
                              "alora_invocation_tokens", "fan_in_fan_out"}) {
    const Json& value = field(config, variant);
    if (!value.empty() && value != false) refuse("{} is set. Start from a plain LoRA adapter", variant);
  }
  for (const char* more : {"modules_to_save", "trainable_token_indices", "target_parameters"}) {
    if (field(config, more).empty()) continue;
    refuse(
        "{} is set, so this adapter trains more than the linear layers' LoRA. Merge it with PEFT, and use that model",
        more);
  }
  if (const Json& bias = field(config, "bias"); !bias.is_null() && bias != "none")
    refuse("bias is {}, so this adapter trains the model's biases. Merge it with PEFT, and use that model",
           bias.dump());
  // These change the base model's weights whenever PEFT loads the adapter.
  const std::string initialization = field(config, "init_lora_weights").dump();
  for (const char* method : {"pissa", "olora", "corda", "loftq"}) {
    if (initialization.find(method) != std::string::npos) {
      refuse("init_lora_weights is {}. Convert the adapter to plain LoRA with PEFT first", initialization);
    }
  }
  AdapterSpec spec{config.at("r"),
                   config.at("lora_alpha"),
                   0,
                   {},
                   field_or(config, "use_rslora", false),
                   field_or(config, "use_dora", false)};
  if (spec.rank < 1 || spec.rank > 1024 || spec.alpha <= 0) refuse("r must be 1 to 1024, and lora_alpha above 0");
  return spec;
}

fs::path weights_in(const fs::path& folder) {
  if (!fs::exists(folder / adapter_weights_name) && fs::exists(folder / "adapter_model.bin")) {
    refuse(
        "the adapter in {} is a pickle (adapter_model.bin), which can run code. Load it in PEFT, and save_pretrained "
        "writes safetensors",
        folder.string());
  }
  return folder / adapter_weights_name;
}

}  // namespace

std::string adapter_config_text(const ModelFiles& base, const ModelSpec& model, const AdapterSpec& adapter) {
  // Plain names would match the layers of the vision tower too.
  std::vector<int> layers;
  for (int layer = 0; layer < model.layer_count(); ++layer) {
    if (adapter.covers(layer)) layers.push_back(layer);
  }
  const bool listed = std::ssize(layers) < model.layer_count() && !model.multimodal;
  const Json targets = model.multimodal ? Json(fmt::format(R"(.*language_model\.layers\.({})\..*\.({}))",
                                                           fmt::join(layers, "|"), fmt::join(adapter.targets, "|")))
                                        : Json(adapter.targets);
  const bool whole_alpha = adapter.alpha == std::floor(adapter.alpha);  // some readers want an integer
  const Json config{{"peft_type", "LORA"},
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
  return config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

void require_adapter(const fs::path& folder) {
  if (!fs::exists(folder / adapter_config_name))
    refuse("there is no adapter in {}. Train first, or name one with --adapter DIR", folder.string());
}

AdapterReader::AdapterReader(const fs::path& folder, const ModelSpec& model)
    : spec_(read_json_file(folder / adapter_config_name, to_adapter_spec)), weights_(weights_in(folder)) {
  // The tensors say what is adapted; target_modules may be a pattern.
  const std::vector<std::string> names = weights_.names();
  std::set<std::string> unused(names.begin(), names.end());
  const auto is_adapted = [&](const TensorSpec& weight) {
    return weight.projection && unused.contains(adapter_tensor_name(weight, LoraPart::a));
  };
  std::set<std::string> targets;
  for (const TensorSpec& weight : model.tensors.all()) {
    if (!is_adapted(weight)) continue;
    if (targets.empty()) spec_.first_layer = weight.layer;
    targets.insert(weight.projection->target);
    spec_.last_layer = weight.layer;
  }
  spec_.targets = model.tensors.targets();
  std::erase_if(spec_.targets, [&](const std::string& target) { return !targets.contains(target); });
  for (const TensorSpec& weight : model.tensors.all()) {
    if (spec_.adapts(weight) && !is_adapted(weight)) {
      refuse(
          "the adapter in {} covers layers {} to {}, but leaves out {} of layer {}. pptrain needs the same linear "
          "layers adapted in one unbroken range of layers. Merge this adapter with PEFT, and use that model",
          folder.string(), spec_.first_layer, spec_.last_layer, weight.projection->target, weight.layer);
    }
    for (const AdapterTensor& tensor : adapter_tensors_of(weight, spec_)) {
      stored(tensor);
      unused.erase(tensor.shape.name);
    }
  }
  if (!unused.empty() || targets.empty()) {
    refuse(
        "{} holds {}. Start from an adapter of this model that has the same linear layers in one range of decoder "
        "layers",
        (folder / adapter_weights_name).string(), unused.empty() ? "no tensors" : *unused.begin());
  }
}

StoredMatrix AdapterReader::stored(const AdapterTensor& tensor) const {
  return weights_.matrix(tensor.shape.name, tensor.shape.rows, tensor.shape.columns, adapter_config_name);
}

}  // namespace pptrain
