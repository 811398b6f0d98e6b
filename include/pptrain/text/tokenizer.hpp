#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "pptrain/formats/model_files.hpp"

namespace pptrain {

/// What stands beside tokenizer.json.
struct TokenizerSettings {
  std::map<std::string, std::string> special_tokens;  ///< "eos_token" and the like
  std::optional<std::string> chat_template;
  /// Set for the class LlamaTokenizer, where transformers ignores how tokenizer.json prepares text.
  std::optional<std::string> llama_prepend_scheme;
};
TokenizerSettings read_tokenizer_settings(ModelFiles& files);

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

struct Encoding {
  std::vector<int32_t> ids;
  std::vector<bool> marked;
};

/// The BPE tokenizer of a Hugging Face model. Threads may share one.
class Tokenizer {
 public:
  explicit Tokenizer(ModelFiles& files);
  ~Tokenizer();

  /// Adds no tokens of its own. A token is marked if any of its bytes is. `text` must be valid UTF-8.
  Encoding encode(std::string_view text, std::span<const ByteRange> marked = {}) const;
  /// Between the model's start token, if it has one, and its end token; neither is doubled.
  std::vector<int32_t> encode_document(std::string_view text) const;

  const TokenizerSettings& settings() const { return settings_; }
  std::vector<std::string> added_tokens() const;

 private:
  struct Parts;
  TokenizerSettings settings_;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace pptrain
