#include "pptrain/import/import.hpp"

#include "pptrain/formats/yaml.hpp"
#include "trainers.hpp"

namespace pptrain {

ImportedConfig import_config(const fs::path& file, int gpus) {
  const Json content = read_yaml_file(file);
  const bool is_axolotl = content.contains("base_model");
  if (!is_axolotl && !content.contains("model_name_or_path")) {
    refuse(
        "{} has neither Axolotl's base_model nor LLaMA-Factory's model_name_or_path. Name a YAML file of one of the "
        "two",
        file.string());
  }
  try {
    Draft draft;
    ForeignSettings settings(content, "", draft);
    (is_axolotl ? import_axolotl : import_llama_factory)(settings, gpus);
    return draft.finish(
        fmt::format("Imported from {}'s {}.", is_axolotl ? "Axolotl" : "LLaMA-Factory", file.filename().string()));
  } catch (const Refusal& refusal) {
    refuse("{}: {}", file.string(), refusal.what());
  }
}

}  // namespace pptrain
