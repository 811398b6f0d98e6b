#pragma once

#include <array>
#include <memory>
#include <optional>

#include "pptrain/base/files.hpp"

namespace pptrain {

/// The files that describe a tokenizer and its chat template. A model has some of them.
inline constexpr std::array tokenizer_file_names{"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                                                 "chat_template.jinja"};

/// The other files beside config.json and the weights that some command reads, or passes on to its output.
inline constexpr std::array companion_file_names{"generation_config.json", "tokenizer.model",
                                                 "preprocessor_config.json", "processor_config.json",
                                                 "video_preprocessor_config.json"};

/// The files of one model, which may have to be downloaded first.
class ModelFiles {
 public:
  explicit ModelFiles(std::string name) : name_(std::move(name)) {}
  ModelFiles(const ModelFiles&) = delete;
  ModelFiles& operator=(const ModelFiles&) = delete;
  virtual ~ModelFiles() = default;

  const std::string& name() const { return name_; }
  /// The commit of a model from the Hub, once a file was found.
  virtual std::string revision() const { return {}; }
  /// The file's local path, if the model has such a file.
  virtual std::optional<fs::path> find(const std::string& file) = 0;
  /// The same, but never downloads.
  virtual std::optional<fs::path> find_local(const std::string& file) { return find(file); }
  /// `remedy` ends the message if the file is missing.
  fs::path require(const std::string& file, std::string_view remedy);

 private:
  std::string name_;
};

/// `path` is a folder or a Hub id.
std::unique_ptr<ModelFiles> open_model(const std::string& path);
fs::path config_json_of(ModelFiles& files);

}  // namespace pptrain
