#include "pptrain/formats/model_files.hpp"

#include "hub.hpp"
#include "pptrain/core/error.hpp"

namespace pptrain {
namespace {

class Folder final : public ModelFiles {
 public:
  using ModelFiles::ModelFiles;

  std::optional<fs::path> find(const std::string& file) override {
    const fs::path path = fs::path(name()) / file;
    return fs::exists(path) ? std::optional(path) : std::nullopt;
  }
};

}  // namespace

fs::path ModelFiles::require(const std::string& file, std::string_view remedy) {
  const auto path = find(file);
  if (!path) refuse("the model {} has no {}. {}", name_, file, remedy);
  return *path;
}

std::unique_ptr<ModelFiles> open_model(const std::string& path) {
  if (fs::is_directory(path)) return std::make_unique<Folder>(path);
  if (fs::exists(path)) refuse("model.path: {} is a file. Name the folder that holds config.json", path);
  if (!is_hub_id(path.substr(0, path.find('@'))))
    refuse("model.path: there is no folder {}, and it is no Hub id of the form owner/name", path);
  return open_hub_model(path);
}

fs::path config_json_of(ModelFiles& files) {
  return files.require("config.json", "Set model.path to a Hugging Face checkpoint");
}

}  // namespace pptrain
