#pragma once

#include <functional>
#include <variant>

#include "conversation.hpp"
#include "example.hpp"
#include "field_rules.hpp"

namespace pptrain {

/// Text that goes to the tokenizer as it is.
struct PlainContent {
  std::string text;
  size_t prompt_bytes = 0;  ///< at its start, which are not trained
  bool is_document = false;
};

/// What a record says, whichever fields it says it with.
struct Content {
  std::string_view form;  ///< for the report
  using Body = std::variant<Example, PlainContent, ChatContent>;
  Body body;
  std::optional<Body> rejected{};  ///< of a preference pair
  UnusedFields unused{};
};

struct FormContext {
  const DataSource& source;
  int vocabulary;
  std::function<bool()> has_template;           ///< asked only where it matters, since it loads the tokenizer
  std::function<const TemplateMarks&()> marks;  ///< and this starts Python
};

Content read_content(std::string_view json, const FormContext& context);

}  // namespace pptrain
