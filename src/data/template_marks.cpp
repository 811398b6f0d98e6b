#include "template_marks.hpp"

#include "fields.hpp"

namespace pptrain {
namespace {

const std::vector<TemplateMarks>& common_marks() {
  static const std::vector<TemplateMarks> marks{{"<|im_start|>", "<|im_start|>assistant"},
                                                {"<|", "<|start_header_id|>assistant<|end_header_id|>"},
                                                {"<start_of_turn>", "<start_of_turn>model", "", "<bos>"},
                                                {"[INST]", "[/INST]", "", "<s>"},
                                                {"<|", "<|assistant|>", "", "<s>"},
                                                {"<｜", "<｜Assistant｜>"}};
  return marks;
}

std::string_view without_start(std::string_view text, std::string_view start_token) {
  return trimmed(text.substr(text.starts_with(start_token) ? start_token.size() : 0));
}

bool has_marks(std::string_view prompt, const TemplateMarks& marks) {
  if (marks.handover.size() < 4 || prompt.find(marks.handover) == std::string_view::npos) return false;
  prompt = without_start(trimmed(prompt), marks.start_token);
  return prompt.ends_with(marks.handover) || (!marks.opening.empty() && prompt.starts_with(marks.opening.substr(0, 2)));
}

}  // namespace

bool TemplateMarks::wrote(std::string_view prompt) const {
  return has_marks(prompt, *this) || std::ranges::any_of(common_marks(), [&](const TemplateMarks& common) {
           return handover.find(common.handover) != std::string::npos && has_marks(prompt, common);
         });
}

std::string_view TemplateMarks::bare(std::string_view answer) const {
  const std::string_view text = trimmed_end(answer);
  for (const std::string& token : {end_token, terminator}) {
    if (!token.empty() && text.ends_with(token)) answer = text.substr(0, text.size() - token.size());
  }
  if (!terminator.empty() && answer.size() < text.size() && trimmed_end(answer).ends_with(terminator)) {
    answer = answer.substr(0, answer.rfind(terminator));
  }
  return answer;
}

TemplateMarks marks_of(ChatRenderer& renderer, const Tokenizer& tokenizer) {
  const std::string question = "\uFDD2";
  const std::string answer = "\uFDD3";
  ChatJson turns = ChatJson::array({chat_message("user", question)});
  const std::string open = chat_request(turns, nullptr, ChatEnd::start_of_answer);
  turns.push_back(chat_message("assistant", answer));
  const std::vector<RenderedChat> chats = renderer.render(std::array{open, chat_request(turns, nullptr)});

  TemplateMarks marks;
  const auto& special = tokenizer.settings().special_tokens;
  if (special.contains("bos_token")) marks.start_token = special.at("bos_token");
  if (special.contains("eos_token")) marks.end_token = special.at("eos_token");
  const std::string_view text = chats[1].text;
  const size_t asked = text.find(question);
  const size_t answered = text.find(answer);
  if (asked > answered || answered == std::string_view::npos) return marks;
  marks.opening = without_start(text.substr(0, asked), marks.start_token);
  // A template may put an empty reasoning block before an answer, and none after a prompt.
  const auto shared = static_cast<size_t>(std::ranges::mismatch(text, chats[0].text).in1 - text.begin());
  const size_t start = asked + question.size();
  marks.handover = trimmed(text.substr(start, (shared > start ? std::min(shared, answered) : answered) - start));
  const std::string_view closed = text.substr(0, chats[1].answers.at(0).end);
  if (closed.size() > answered + answer.size()) marks.terminator = trimmed(closed.substr(answered + answer.size()));
  return marks;
}

bool looks_templated(std::string_view prompt) {
  return std::ranges::any_of(common_marks(), [&](const TemplateMarks& marks) { return has_marks(prompt, marks); });
}

}  // namespace pptrain
