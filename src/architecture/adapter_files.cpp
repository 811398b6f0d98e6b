#include "pptrain/architecture/adapter_files.hpp"

#include <fmt/ranges.h>

#include <set>

#include "pptrain/base/json.hpp"
#include "stored_names.hpp"

namespace pptrain {
namespace {

AdapterSpec to_adapter_spec(const Json& config) {
  if (field(config, "peft_type") != "LORA") refuse("peft_type is not \"LORA\". Start from a LoRA adapter");
  for (const char* variant : {"use_qalora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication",
                              "alora_invocation_tokens", "fan_in_fan_out"}) {
    const Json& value = field(config, variant);
    if (!value.empty() && value != false) refuse("{} is set. Start from a plain LoRA adapter", variant);
  }
  if (!field(config, "modules_to_save").empty()) {
    refuse(
        "modules_to_save is set, so this adapter trains more than the linear layers' LoRA. Merge it with PEFT, and use "
        "that model");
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

std::vector<int32_t> to_token_list(const Json& list, const ModelSpec& model) {
  const auto is_id = [&](const Json& id) {
    return id.is_number_unsigned() &&
           id.get<uint64_t>() < static_cast<uint64_t>(model.vocabulary) + most_trained_tokens;
  };
  if (!list.is_array() || list.size() > most_trained_tokens || !std::ranges::all_of(list, is_id) ||
      std::set(list.begin(), list.end()).size() < list.size()) {
    refuse(
        "trainable_token_indices must list at most {} different ids, of this model's {} tokens or of some that follow "
        "them. Start from an adapter of this model",
        most_trained_tokens, model.vocabulary);
  }
  return list;
}

TokenLists to_token_lists(const Json& given, const ModelSpec& model) {
  TokenLists lists;
  auto& [inputs, outputs] = lists;
  if (given.is_null()) return lists;
  const Json by_module = given.is_object() ? given : Json{{"embed_tokens", given}};
  for (const auto& [module, list] : by_module.items()) {
    if (!module.ends_with("embed_tokens") && !module.ends_with("lm_head"))
      refuse(
          "trainable_token_indices names a module other than embed_tokens and lm_head. Merge this adapter with PEFT");
    (module.ends_with("lm_head") ? outputs : inputs) = to_token_list(list, model);
  }
  if (!model.tied_embeddings) return lists;
  if (!outputs.empty() && outputs != inputs) {
    refuse(
        "trainable_token_indices gives lm_head other rows than embed_tokens, but the model ties the two. Start from an "
        "adapter that has one list");
  }
  return {inputs, inputs};
}

/// transformers loads some multimodal checkpoints as the text model alone, and PEFT then names the layers so.
std::string for_layout_of(const ModelSpec& model, const std::string& name) {
  const std::string root = "base_model.model.model.";
  if (!model.multimodal || !(name.starts_with(root + "layers.") || name.starts_with(root + "embed_tokens.")))
    return name;
  return root + "language_model." + name.substr(root.size());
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

std::vector<ExpertPiece> expert_pieces(const ModelSpec& model, const TensorSpec& weight, const AdapterTensor& tensor) {
  const std::string& wrapped = weight.projection->adapter_name;
  const std::string module = wrapped.substr(0, wrapped.rfind(".base_layer"));
  const std::string ending = tensor.shape.name.substr(wrapped.size());
  const std::vector<std::string> projections = expert_projections(weight);
  const MatrixShape all = tensor.device_shape();
  const int64_t expert_rows = all.rows / weight.experts;
  const int64_t rows = tensor.part == LoraPart::a ? expert_rows : expert_rows / std::ssize(projections);
  std::vector<ExpertPiece> pieces;
  for (int expert = 0; expert < weight.experts; ++expert) {
    for (int64_t i = 0; i < std::ssize(projections); ++i) {
      const std::string name = as_published(fmt::format("{}.{}.{}{}", module, expert, projections[i], ending), model);
      pieces.push_back({{name, rows, all.columns}, expert * expert_rows + i * rows % expert_rows});
    }
  }
  return pieces;
}

void require_adapter(const fs::path& folder) {
  if (!fs::exists(folder / adapter_config_name))
    refuse("there is no adapter in {}. Train first, or name one with --adapter DIR", folder.string());
}

TokenLists read_trained_tokens(const fs::path& folder, const ModelSpec& model) {
  return read_json_file(folder / adapter_config_name, [&](const Json& config) {
    return to_token_lists(field(config, "trainable_token_indices"), model);
  });
}

AdapterReader::AdapterReader(const fs::path& folder, const ModelSpec& model)
    : spec_(read_json_file(folder / adapter_config_name, to_adapter_spec)), weights_(weights_in(folder)) {
  std::set<std::string> unused;
  for (const std::string& name : weights_.names()) {
    names_[for_layout_of(model, name)] = name;
    unused.insert(name);
  }
  spec_.tokens = read_trained_tokens(folder, model);
  for (const AdapterTensor& tensor : token_tensors(model, spec_)) unused.erase(stored_name(tensor.shape.name));
  find_targets(model);
  for (const TensorSpec& weight : model.tensors.all()) {
    for (const AdapterTensor& tensor : adapter_tensors_of(weight, spec_)) {
      const std::vector<ExpertPiece> pieces = pieces_of(model, weight, tensor);
      if (tensor.part == LoraPart::a && !names_.contains(pieces[0].shape.name)) {
        refuse(
            "the adapter in {} covers layers {} to {}, but leaves out {} of layer {}. pptrain needs the same linear "
            "layers "
            "adapted in one unbroken range of layers. Merge this adapter with PEFT, and use that model",
            folder.string(), spec_.first_layer, spec_.last_layer, weight.projection->target, weight.layer);
      }
      for (const ExpertPiece& piece : pieces) unused.erase(stored_name(piece.shape.name));
      if (pieces[0].shape.name != tensor.shape.name) pieces_[tensor.shape.name] = pieces;
    }
  }
  if (!unused.empty() || spec_.targets.empty()) {
    refuse(
        "{} holds {}. Start from an adapter of this model that has the same linear layers in one range of decoder "
        "layers",
        (folder / adapter_weights_name).string(), unused.empty() ? "no tensors" : *unused.begin());
  }
  for (const AdapterTensor& tensor : adapter_tensors(model, spec_)) check_shape(tensor);
}

/// The tensors say what is adapted; target_modules may be a pattern.
void AdapterReader::find_targets(const ModelSpec& model) {
  std::set<std::string> targets;
  for (const TensorSpec& weight : model.tensors.all()) {
    if (!weight.projection) continue;
    const AdapterTensor a{
        {adapter_tensor_name(weight, LoraPart::a), weight.experts}};  // of rank 1; only its name counts
    if (!names_.contains(pieces_of(model, weight, a)[0].shape.name)) continue;
    if (targets.empty()) spec_.first_layer = weight.layer;
    targets.insert(weight.projection->target);
    spec_.last_layer = weight.layer;
  }
  spec_.targets = model.tensors.targets();
  std::erase_if(spec_.targets, [&](const std::string& target) { return !targets.contains(target); });
}

std::vector<ExpertPiece> AdapterReader::pieces_of(const ModelSpec& model, const TensorSpec& weight,
                                                  const AdapterTensor& tensor) const {
  if (weight.experts == 0 || names_.contains(tensor.shape.name)) return {{tensor.shape}};
  return expert_pieces(model, weight, tensor);
}

void AdapterReader::check_shape(const AdapterTensor& tensor) const {
  if (pieces_.contains(tensor.shape.name)) {
    for (const ExpertPiece& piece : pieces_.at(tensor.shape.name)) stored(piece.shape);
    return;
  }
  const TensorEntry& entry = weights_.entry(stored_name(tensor.shape.name), adapter_config_name);
  if (tensor.experts > 0 && entry.shape != std::vector{tensor.shape.rows, tensor.shape.columns}) {
    refuse(
        "the adapter's {} has the shape [{}], but PEFT 0.22 gives this model's experts [{}, {}]. If PEFT 0.18 wrote "
        "it, merge it with that version, and use that model",
        entry.name, fmt::join(entry.shape, ", "), tensor.shape.rows, tensor.shape.columns);
  }
  stored(tensor.shape);
}

std::string AdapterReader::stored_name(const std::string& name) const {
  return names_.contains(name) ? names_.at(name) : name;
}

StoredMatrix AdapterReader::stored(const MatrixShape& shape) const {
  return weights_.matrix(stored_name(shape.name), shape.rows, shape.columns, adapter_config_name);
}

std::vector<float> AdapterReader::read(const AdapterTensor& tensor) const {
  const auto pieces = pieces_.find(tensor.shape.name);
  if (pieces == pieces_.end()) return stored(tensor.shape).read_floats();
  std::vector<float> values;
  for (const auto& [shape, first_row] : pieces->second) {
    const std::vector<float> piece = stored(shape).read_floats();
    if (first_row * shape.columns == std::ssize(values)) {
      values.insert(values.end(), piece.begin(), piece.end());
    } else if (!std::ranges::equal(piece, std::span(values).last(piece.size()))) {
      refuse(
          "the adapter's {} differs from the A of that expert's gate, and pptrain has one A for both. Merge this "
          "adapter with PEFT, and use that model",
          shape.name);
    }
  }
  return tensor.to_file_order(std::move(values));
}

}  // namespace pptrain
