#include "pptrain/hub/model_files.hpp"

#include "hub.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/hub/hub_id.hpp"

namespace pptrain {
namespace {

class Folder final : public ModelFiles {
 public:
  using ModelFiles::ModelFiles;

  std::optional<fs::path> find(const std::string& file) override {
    const fs::path path = fs::path(name()) / file;
    if (fs::exists(path)) return path;
    if (fs::is_symlink(path)) {
      refuse("{} is a link that leads nowhere. Copy the model with `cp -rL`, which follows links", path.string());
    }
    return std::nullopt;
  }
};

constexpr const char* gguf_remedy =
    "GGUF files are for inference: use the checkpoint that they were converted from, in safetensors";

/// What to use instead, if the model is there in a format that pptrain does not read.
std::optional<std::string> other_format(ModelFiles& files) {
  if (files.find("params.json") || files.find_local("consolidated.safetensors")) {
    return "It is in Mistral's or Meta's native format: use the same model in Hugging Face's format, with config.json "
           "and model*.safetensors";
  }
  if (files.find("pytorch_model.bin.index.json") || files.find_local("pytorch_model.bin")) {
    return "Its weights are pickles (pytorch_model*.bin), which can run code: load it in transformers, and "
           "save_pretrained writes safetensors";
  }
  std::error_code on_the_hub;
  for (const fs::directory_entry& entry : fs::directory_iterator(files.name(), on_the_hub)) {
    if (entry.path().extension() == ".gguf") return gguf_remedy;
  }
  return files.name().ends_with("GGUF") ? std::optional(gguf_remedy) : std::nullopt;
}

}  // namespace

fs::path ModelFiles::require(const std::string& file, std::string_view remedy) {
  const auto path = find(file);
  if (!path)
    refuse("the model {} has no {}. {}", name_, file,
           file == "config.json" || file == "model.safetensors" ? other_format(*this).value_or(std::string(remedy))
                                                                : remedy);
  return *path;
}

std::unique_ptr<ModelFiles> open_model(const std::string& path) {
  if (fs::is_directory(path)) return std::make_unique<Folder>(path);
  if (path.ends_with(".gguf")) refuse("model.path: {}", gguf_remedy);
  if (fs::exists(path)) refuse("model.path: {} is a file. Name the folder that holds config.json", path);
  if (!is_hub_id(path.substr(0, path.find('@'))))
    refuse("model.path: there is no folder {}, and it is no Hub id of the form owner/name", path);
  return open_hub_model(path);
}

fs::path config_json_of(ModelFiles& files) {
  return files.require("config.json", "Set model.path to a Hugging Face checkpoint");
}

}  // namespace pptrain
