#include "stored_names.hpp"

#include <fmt/format.h>

namespace pptrain {
namespace {

constexpr std::array other_towers{"vision_tower.", "multi_modal_projector.", "visual.",
                                  "embed_vision.", "audio_tower.",           "embed_audio."};

/// The table's word, and then Mixtral's.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> mixtral_words{
    {{".mlp.", ".block_sparse_moe."}, {".gate_proj", ".w1"}, {".up_proj", ".w3"}, {".down_proj", ".w2"}}};

void replace_first(std::string& name, std::string_view from, std::string_view to) {
  if (const size_t start = name.find(from); start != std::string::npos) name.replace(start, from.size(), to);
}

bool is_left_out(const std::string& name, const ModelSpec& spec) {
  const auto is_in = [&](const char* tower) { return name.find(tower) != std::string::npos; };
  if (name.starts_with("mtp.") || std::ranges::any_of(other_towers, is_in)) return true;
  for (int layer = spec.layer_count(); layer < spec.layer_count() + spec.skipped_layers; ++layer) {
    if (name.starts_with(fmt::format("model.layers.{}.", layer))) return true;
  }
  return false;
}

}  // namespace

std::string table_name_of(const std::string& stored, const ModelSpec& spec) {
  std::string name = stored;
  if (name.starts_with("language_model.") || name.starts_with("model.language_model."))
    replace_first(name, "language_model.", "");
  if (is_left_out(name, spec)) return "";
  if (spec.model_type == "mixtral") {
    for (const auto& [usual, own] : mixtral_words) replace_first(name, own, usual);
  }
  if (name.ends_with("_proj_bias")) replace_first(name, "_proj_bias", "_proj.bias");
  if (name.ends_with("_proj_blocks") && spec.stored_in_mxfp4) replace_first(name, "_proj_blocks", "_proj");
  return spec.tensors.find(name + ".weight") ? name + ".weight" : name;
}

std::vector<std::string> expert_projections(const TensorSpec& weight) {
  if (weight.module().ends_with("gate_up_proj")) return {"gate_proj", "up_proj"};
  return {"down_proj"};
}

std::string as_published(std::string name, const ModelSpec& spec) {
  if (spec.model_type != "mixtral") return name;
  for (const auto& [usual, own] : mixtral_words) replace_first(name, usual, own);
  return name;
}

}  // namespace pptrain
