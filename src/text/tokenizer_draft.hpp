#pragma once

#include "pptrain/base/json.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

/// A model's tokenizer files while tokens are added to them, with the ids that transformers would give.
class TokenizerDraft {
 public:
  /// Refuses a tokenizer that already has more than `most_tokens`.
  TokenizerDraft(ModelFiles& model, int most_tokens);

  /// One more than the largest id.
  int32_t size() const { return size_; }
  /// Returns its id. A token that the tokenizer has keeps its own.
  int32_t add_special(const std::string& text);
  /// Those of another tokenizer.json, which was made from this one, up to `last_id`.
  void add_tokens_of(const fs::path& other, int32_t last_id);
  /// Empty if nothing was added.
  FileTexts changed_files() const;

 private:
  /// `entry` is as in tokenizer.json, apart from its id.
  int32_t add(Json entry);

  Json tokenizer_;
  Json settings_;
  std::map<std::string, int32_t> added_ids_;
  int32_t size_ = 0;
  bool is_changed_ = false;
};

}  // namespace pptrain
