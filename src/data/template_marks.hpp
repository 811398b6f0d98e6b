#pragma once

#include "pptrain/text/chat.hpp"

namespace pptrain {

/// What a chat template writes around a question and its answer. It tells text that has been through one already.
struct TemplateMarks {
  std::string opening;   ///< before the question
  std::string handover;  ///< between the question and the answer
  std::string terminator{};
  std::string start_token{};
  std::string end_token{};

  bool wrote(std::string_view prompt) const;
  /// Without the terminators, end tokens and spaces after them at its end.
  std::string_view bare(std::string_view answer) const;
};

/// By rendering a short chat. They are empty if the template refuses it.
TemplateMarks marks_of(ChatRenderer& renderer, const Tokenizer& tokenizer);
/// Whether a prompt has the marks of any common template.
bool looks_templated(std::string_view prompt);

}  // namespace pptrain
