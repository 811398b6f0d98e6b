#include "prompt.hpp"

#include "pptrain/formats/json.hpp"
#include "pptrain/text/chat.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

void add_end_tokens(const std::optional<fs::path>& file, std::set<int32_t>& stops) {
  if (!file) return;
  // One id or a list of them; a number is a range of one.
  read_json_file(*file, [&](const Json& config) {
    for (const Json& id : field(config, "eos_token_id")) stops.insert(id.get<int32_t>());
  });
}

}  // namespace

Prompt::Prompt(ModelFiles& model, const fs::path& adapter, const Sampling& sampling, int vocabulary)
    : tokenizer_(model) {
  for (const std::string& text : {sampling.prompt, sampling.system.value_or("")}) {
    if (!is_utf8(text)) refuse("the prompt is not UTF-8. Set the terminal to that");
  }
  add_end_tokens(model.find("generation_config.json"), stops_);
  add_end_tokens(config_json_of(model), stops_);
  if (const auto& special = tokenizer_.settings().special_tokens; special.contains("eos_token")) {
    stops_.insert(tokenizer_.encode(special.at("eos_token")).ids.back());
  }
  ChatTemplates templates = tokenizer_.settings().templates;
  if (const fs::path own = adapter / "chat_template.jinja"; fs::exists(own)) templates.usual = read_chat_template(own);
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
  ChatRenderer renderer(tokenizer_, templates, today());
  const auto render = [&](const ChatJson& messages, ChatEnd end) {
    return renderer.render(std::array{chat_request(messages, nullptr, end)})[0];
  };
  ChatJson question = ChatJson::array();
  if (sampling.system) question.push_back(chat_message("system", *sampling.system));
  question.push_back(chat_message("user", sampling.prompt));
  const RenderedChat open = render(question, ChatEnd::start_of_answer);
  if (!open.fault.empty()) refuse("{}", open.fault);
  tokens_ = tokenizer_.encode(open.text).ids;

  // Training teaches the template's terminator, which a base model's config does not list.
  const ChatJson exchange = ChatJson::array({chat_message("user", "Hi"), chat_message("assistant", "Hello")});
  const RenderedChat closed = render(exchange, ChatEnd::last_message);
  if (closed.answers.empty()) return;
  const std::string answer = closed.text.substr(0, closed.answers[0].end);
  const auto ends_answer = [&](const std::string& token) { return answer.ends_with(token); };
  if (std::ranges::any_of(tokenizer_.added_tokens(), ends_answer)) stops_.insert(tokenizer_.encode(answer).ids.back());
}

std::string Prompt::unprinted() const { return printable(tokenizer_.decode_after(recent_, printed_tokens_), "\n\t"); }

bool Prompt::extend(int32_t token, std::ostream& output) {
  if (stops_.contains(token)) return false;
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
