#pragma once

// The files with which other programs tokenize, and stop, as the training did.

#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

inline constexpr const char* generation_config_file = "generation_config.json";

/// A model's files, except where an adapter's folder has a tokenizer, template or generation config of its own.
class AdaptedFiles final : public ModelFiles {
 public:
  AdaptedFiles(ModelFiles& model, fs::path adapter)
      : ModelFiles(model.name()), model_(model), adapter_(std::move(adapter)) {}

  std::optional<fs::path> find(const std::string& file) override {
    return is_adapters(file) ? in_adapter(file) : model_.find(file);
  }
  std::optional<fs::path> find_local(const std::string& file) override {
    return is_adapters(file) ? in_adapter(file) : model_.find_local(file);
  }

 private:
  bool is_adapters(const std::string& file) const;
  std::optional<fs::path> in_adapter(const std::string& file) const;

  ModelFiles& model_;
  fs::path adapter_;
};

/// Those that are on this machine.
FileTexts stored_tokenizer_files(ModelFiles& files);
/// The same for a tokenizer that pptrain reads, such that AutoTokenizer gives its ids whatever model stands beside
/// them.
FileTexts portable_tokenizer_files(ModelFiles& files);

/// The model's own end tokens, and after them those with which `templates` end an answer.
std::vector<int32_t> stop_tokens(ModelFiles& files, const Tokenizer& tokenizer, const ChatTemplates& templates);
/// The model's generation config, which then also stops at `stops`.
std::string generation_config_text(ModelFiles& files, const std::vector<int32_t>& stops);

}  // namespace pptrain
