#pragma once

#include <ostream>

#include "pptrain/config/config.hpp"
#include "pptrain/text/chat.hpp"

namespace pptrain {

/// The text side of generation: the tokenizer and the chat template that an adapter was trained with. Where its folder
/// has none, they are the model's and the first [[data]] table's.
class AnswerText {
 public:
  /// Without `as_chat`, there is no template.
  AnswerText(ModelFiles& model, const fs::path& adapter, const Config& config, bool as_chat = true);

  /// A model that is trained on ids may have none.
  bool has_tokenizer() const { return tokenizer_.has_value(); }
  /// Refuses a model without one.
  const Tokenizer& tokenizer() const;
  const ChatTemplates& templates() const { return templates_; }
  const std::vector<int32_t>& stops() const { return stops_; }

  /// The text that `tokens` add to `before`. Without a tokenizer, their ids.
  ChatJson spell(std::span<const int32_t> before, std::span<const int32_t> tokens) const;
  /// What of a prompt decides on the first space of its answer: nothing, if it is a chat.
  static std::span<const int32_t> context_of(std::span<const int32_t> prompt, bool is_chat) {
    return prompt.last(is_chat ? 0 : std::min<size_t>(prompt.size(), 8));
  }

 private:
  std::optional<Tokenizer> tokenizer_;
  ChatTemplates templates_;
  std::vector<int32_t> stops_;
};

/// Prints an answer as it grows.
class AnswerPrinter {
 public:
  AnswerPrinter(const Tokenizer& tokenizer, std::span<const int32_t> context, std::ostream& output)
      : tokenizer_(tokenizer),
        output_(output),
        recent_(context.begin(), context.end()),
        printed_tokens_(context.size()) {}

  /// Prints what is certain of the text.
  void extend(int32_t token);
  void finish() const { output_ << unprinted() << std::endl; }

 private:
  std::string unprinted() const;

  const Tokenizer& tokenizer_;
  std::ostream& output_;
  std::vector<int32_t> recent_;  ///< the last printed tokens, which decide on a leading space, and the unprinted
  size_t printed_tokens_;
};

}  // namespace pptrain
