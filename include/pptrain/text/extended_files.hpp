#pragma once

#include "pptrain/architecture/adapter.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

class MemoryFile;

/// A model's files, with a job's own tokens in the tokenizer. The files on the disk never change.
class ExtendedFiles final : public ModelFiles {
 public:
  /// `path` is a folder or a Hub id.
  explicit ExtendedFiles(const std::string& path);
  ~ExtendedFiles() override;

  /// Adds what the tokenizer lacks: first the tokens of lora.init_from, which keep their ids, and then those of
  /// model.add_tokens and ChatML. Returns the size of a vocabulary that has rows for them.
  int add_tokens(const Config& config, const ModelSpec& model);
  /// Those that the config added, and that lora.init_from lacks too.
  const std::set<int32_t>& new_tokens() const { return new_tokens_; }
  /// Those that lora.train_tokens asks for, as far as that needs neither data nor weights.
  std::set<int32_t> configured_tokens(const LoraSettings& settings, const ModelSpec& model);
  /// In place of both calls, for a plan. It takes each token that the config names as one to be trained, and as a new
  /// one if the model has no tokenizer.
  void assume_tokens(const Config& config, ModelSpec& model, AdapterSpec& adapter);

  std::string revision() const override { return model_->revision(); }
  std::optional<fs::path> find(const std::string& file) override;
  std::optional<fs::path> find_local(const std::string& file) override;

 private:
  explicit ExtendedFiles(std::unique_ptr<ModelFiles> model);

  std::unique_ptr<ModelFiles> model_;
  std::map<std::string, std::unique_ptr<MemoryFile>> changed_;
  std::set<int32_t> named_tokens_;
  std::set<int32_t> new_tokens_;
};

}  // namespace pptrain
