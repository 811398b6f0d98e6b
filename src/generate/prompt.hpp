#pragma once

#include <ostream>

#include "pptrain/generate/sample.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

/// The text side of sampling: the prompt's tokens, and the answer as it grows.
class Prompt {
 public:
  Prompt(ModelFiles& files, const Sampling& sampling, int vocabulary);

  const std::vector<int32_t>& tokens() const { return tokens_; }
  /// Prints what is certain of the text. False if the token ends the answer.
  bool extend(int32_t token, std::ostream& output);
  void finish(std::ostream& output) const;

 private:
  void render_chat(const ChatTemplates& templates, const Sampling& sampling);
  std::string unprinted() const;

  Tokenizer tokenizer_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> stops_;
  std::vector<int32_t> recent_;  ///< the last printed tokens, which decide on a leading space, and the unprinted
  size_t printed_tokens_ = 0;
};

}  // namespace pptrain
