#include "pptrain/text/chat.hpp"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include "pptrain/base/json.hpp"
#include "pptrain/text/unicode.hpp"
#include "python_sources.hpp"

namespace pptrain {
namespace {

std::shared_ptr<PythonHelper> helper_for(const ChatTemplates& templates, PythonPool* pool) {
  if (!templates.usual) {
    refuse(
        R"(the model has no chat template. Set data.chat_template to "chatml" or to a file, use the model's instruct )"
        "version, or give records of text");
  }
  static const std::string python = find_python_with_jinja();
  const std::string job = "runs the chat template";
  return pool ? pool->lend(python, chat_helper_source, job)
              : std::make_shared<PythonHelper>(python, chat_helper_source, job);
}

/// `reply` is a message, or the text in parts, of which every second one is an answer.
RenderedChat rendered_from(const Json& reply) {
  if (reply.is_string()) return {{}, {}, reply};
  RenderedChat chat;
  bool is_answer = false;
  for (const Json& part : reply) {
    const size_t begin = chat.text.size();
    bool is_result = false;
    for (const Json& piece : part) {  // a string is a range of one
      const size_t start = chat.text.size();
      chat.text += piece.get_ref<const std::string&>();
      if (std::exchange(is_result, !is_result)) chat.enclosed_results.push_back({start, chat.text.size()});
    }
    if (is_answer) chat.answers.push_back({begin, chat.text.size()});
    is_answer = !is_answer;
  }
  return chat;
}

std::vector<std::string> stop_texts(const Tokenizer& tokenizer) {
  std::vector<std::string> texts;
  for (const int32_t token : tokenizer.settings().stop_tokens) texts.push_back(tokenizer.decode({&token, 1}));
  return texts;
}

}  // namespace

ChatJson chat_message(std::string_view role, std::string content) {
  ChatJson message;
  message["role"] = role;
  message["content"] = std::move(content);
  return message;
}

std::string chat_request(const ChatJson& messages, const ChatJson& tools, ChatEnd end) {
  return fmt::format(R"({{"messages":{},"tools":{}{}}})", messages.dump(), tools.dump(),
                     end == ChatEnd::start_of_answer ? R"(,"open":true)" : "");
}

std::string today() { return fmt::format("{:%Y-%m-%d}", fmt::localtime(std::time(nullptr))); }

std::string find_python_with_jinja() { return find_python("jinja2", "chat data"); }

std::string read_chat_template(const fs::path& path) {
  const std::string text = read_file(path);
  if (!is_utf8(text)) refuse("the chat template {} is not UTF-8. Save it so", path.string());
  return text.substr(text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
}

ChatRenderer::ChatRenderer(const Tokenizer& tokenizer, const ChatTemplates& templates, const std::string& date,
                           const std::string& arguments, PythonPool* pool)
    : helper_(helper_for(templates, pool)) {
  const Json setup{{"template", *templates.usual},
                   {"tool_template", templates.with_tools ? Json(*templates.with_tools) : Json()},
                   {"variables", tokenizer.settings().special_tokens},
                   {"added_tokens", tokenizer.added_tokens()},
                   {"stop_tokens", stop_texts(tokenizer)},
                   {"arguments", Json::parse(arguments)},
                   {"date", date}};
  const Json fault = Json::parse(helper_->ask(setup.dump()));
  if (!fault.is_null()) refuse("{}", fault.get<std::string>());
}

std::vector<RenderedChat> ChatRenderer::render(std::span<const std::string> chats) {
  std::vector<RenderedChat> rendered;
  for (const Json& reply : Json::parse(helper_->ask(fmt::format("[{}]", fmt::join(chats, ","))))) {
    rendered.push_back(rendered_from(reply));
  }
  return rendered;
}

}  // namespace pptrain
