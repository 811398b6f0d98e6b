#pragma once

#include <nlohmann/json_fwd.hpp>

#include "pptrain/text/python.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

/// Templates see the order of its keys.
using ChatJson = nlohmann::ordered_json;

enum class ChatEnd : uint8_t { last_message, start_of_answer };

ChatJson chat_message(std::string_view role, std::string content);
/// A chat for ChatRenderer. `messages` and `tools` are as apply_chat_template takes them, and every message without
/// tool calls has text as its content.
std::string chat_request(const ChatJson& messages, const ChatJson& tools, ChatEnd end = ChatEnd::last_message);

struct RenderedChat {
  std::string text;
  /// For each assistant turn, its text, tool calls and terminator. Empty for a turn that the template leaves out.
  std::vector<ByteRange> answers;
  std::string fault;                          ///< why there is no text
  std::vector<ByteRange> enclosed_results{};  ///< tool results that the template writes inside an answer
};

/// As ChatRenderer takes a date.
std::string today();

/// Runs a chat template in the real jinja2, in a Python process of its own. One thread may use it.
class ChatRenderer {
 public:
  /// `date`, as in 2027-01-31, is what the template gets when it asks for today's. `arguments` is a JSON object of
  /// further variables, as DataSource::template_arguments is.
  ChatRenderer(const Tokenizer& tokenizer, const ChatTemplates& templates, const std::string& date,
               const std::string& arguments = "{}", PythonPool* pool = nullptr);

  /// Each chat comes from `chat_request`.
  std::vector<RenderedChat> render(std::span<const std::string> chats);

 private:
  std::shared_ptr<PythonHelper> helper_;
};

std::string find_python_with_jinja();

}  // namespace pptrain
