#include "exported_adapter.hpp"

#include "pptrain/architecture/base_model.hpp"

namespace pptrain {
namespace {

AdapterReader open_adapter(const fs::path& folder, const ModelSpec& spec) {
  require_adapter(folder);
  return {folder, spec};
}

}  // namespace

ExportedAdapter::ExportedAdapter(const ModelSettings& model, const AdapterChoice& adapter)
    : choice(adapter),
      files(open_model(model.path)),
      spec(read_model_spec(config_json_of(*files))),
      reader(open_adapter(adapter.folder, spec)) {}

void ExportedAdapter::require_base_model() const {
  if (choice.on_other_weights) return;
  const BaseModel base = base_model_of(choice.folder);
  if (!base.needs_comparing(*files)) return;
  if (!files->find("model.safetensors.index.json") && !files->find("model.safetensors")) return;
  ModelWeights weights(*files, spec);
  base.require_weights(weights, spec);
}

}  // namespace pptrain
