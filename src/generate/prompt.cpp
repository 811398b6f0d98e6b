#include "prompt.hpp"

#include "pptrain/base/json.hpp"
#include "pptrain/text/chat.hpp"
#include "pptrain/text/tokenizer_files.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
Prompt::Prompt(ModelFiles& files, const Sampling& sampling, int vocabulary) : tokenizer_(files) {
  for (const std::string& text : {sampling.prompt, sampling.system.value_or("")}) {
    if (!is_utf8(text)) refuse("the prompt is not UTF-8. Set the terminal to that");
  }
  const ChatTemplates& templates = tokenizer_.settings().templates;
  stops_ = stop_tokens(files, tokenizer_, sampling.raw ? ChatTemplates{} : templates);
  if (sampling.raw || !templates.usual) {
    if (sampling.system) refuse("--system needs a chat template, and no --raw");
    tokens_ = tokenizer_.encode_document(sampling.prompt, {}, {true, false}).ids;
    recent_ = tokens_;
    printed_tokens_ = recent_.size();
  } else {
    render_chat(templates, sampling);
  }
  if (tokens_.empty()) refuse("--prompt is empty. Give some text");
  if (std::ranges::max(tokens_) >= vocabulary)
    refuse("the tokenizer has more tokens than the model. Check that they belong together");
}

void Prompt::render_chat(const ChatTemplates& templates, const Sampling& sampling) {
  ChatJson question = ChatJson::array();
  if (sampling.system) question.push_back(chat_message("system", *sampling.system));
  question.push_back(chat_message("user", sampling.prompt));
  const RenderedChat open = ChatRenderer(tokenizer_, templates, today())
                                .render(std::array{chat_request(question, nullptr, ChatEnd::start_of_answer)})[0];
  if (!open.fault.empty()) refuse("{}", open.fault);
  tokens_ = tokenizer_.encode(open.text).ids;
}

std::string Prompt::unprinted() const { return printable(tokenizer_.decode_after(recent_, printed_tokens_), "\n\t"); }

bool Prompt::extend(int32_t token, std::ostream& output) {
  if (std::ranges::count(stops_, token) > 0) return false;
  recent_.push_back(token);
  const std::string text = unprinted();
  if (text.empty() || text.ends_with("\uFFFD")) return true;  // a character may take several tokens
  output << text << std::flush;
  recent_.erase(recent_.begin(), recent_.begin() + static_cast<int64_t>(printed_tokens_));
  printed_tokens_ = recent_.size();
  return true;
}

void Prompt::finish(std::ostream& output) const { output << unprinted() << std::endl; }

}  // namespace pptrain
