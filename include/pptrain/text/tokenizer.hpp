#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "pptrain/hub/model_files.hpp"

namespace pptrain {

inline constexpr const char* tool_template_file = "additional_chat_templates/tool_use.jinja";

struct ChatTemplates {
  std::optional<std::string> usual;
  std::optional<std::string> with_tools;  ///< for chats that have tools, if those have a template of their own
};
std::string read_chat_template(const fs::path& path);

/// What stands beside tokenizer.json.
struct TokenizerSettings {
  std::map<std::string, std::string> special_tokens;  ///< "eos_token" and the like
  ChatTemplates templates;
  std::vector<int32_t> stop_tokens;  ///< that the model's configs list
  std::string class_name;            ///< that transformers would load
  std::string added_tokens_json = "[]";
  std::optional<bool> add_prefix_space;
  bool legacy = false;
};
TokenizerSettings read_tokenizer_settings(ModelFiles& files);
std::vector<int32_t> configured_stop_tokens(ModelFiles& files);

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

struct Encoding {
  std::vector<int32_t> ids;
  std::vector<bool> marked;
};

/// Which ends of its document a text has. A long document is tokenized in several passages.
struct Passage {
  bool starts = true;
  bool ends = true;
};

/// The BPE tokenizer of a Hugging Face model. Threads may share one.
class Tokenizer {
 public:
  explicit Tokenizer(ModelFiles& files);
  ~Tokenizer();

  /// Adds no tokens of its own. A token is marked if any of its bytes is. `text` must be valid UTF-8.
  Encoding encode(std::string_view text, std::span<const ByteRange> marked = {}) const;
  /// The ordinary tokens of `text`, as if the tokenizer had no added ones.
  std::vector<int32_t> spell(std::string_view text) const;
  /// Between the model's start token, if it has one, and its end token, which is marked; neither is doubled.
  Encoding encode_document(std::string_view text, std::span<const ByteRange> marked = {}, Passage passage = {}) const;
  /// Special tokens are kept, and ids that the tokenizer does not have are passed over.
  std::string decode(std::span<const int32_t> ids) const;
  /// The text that follows the first `known` ids. Decoders treat the start of a text apart, so they need those.
  std::string decode_after(std::span<const int32_t> ids, size_t known) const;

  const TokenizerSettings& settings() const { return settings_; }
  std::vector<std::string> added_tokens() const;
  std::span<const int32_t> document_start() const;

 private:
  struct Parts;
  TokenizerSettings settings_;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace pptrain
