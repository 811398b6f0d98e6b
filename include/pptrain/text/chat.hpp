#pragma once

#include "pptrain/text/python.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

struct RenderedChat {
  std::string text;
  /// For each assistant turn, its text, tool calls and terminator. Empty for a turn that the template leaves out.
  std::vector<ByteRange> answers;
  std::string fault;  ///< why there is no text
};

/// As ChatRenderer takes a date.
std::string today();

/// Runs a chat template in the real jinja2, in a Python process of its own. One thread may use it.
class ChatRenderer {
 public:
  /// `date`, as in 2027-01-31, is what the template gets when it asks for today's.
  ChatRenderer(const Tokenizer& tokenizer, const ChatTemplates& templates, const std::string& date);

  /// Each chat is the JSON of an object with `messages` and perhaps `tools`, as apply_chat_template takes them.
  /// Every message has text as its content. A chat that has `open` ends with the start of an answer instead.
  std::vector<RenderedChat> render(std::span<const std::string> chats);

 private:
  PythonHelper helper_;
};

std::string find_python_with_jinja();

}  // namespace pptrain
