#include "record_encoder.hpp"

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

/// The model or the machine is at fault, not the record.
class SetupRefusal : public Refusal {
 public:
  explicit SetupRefusal(const Refusal& cause) : Refusal(cause) {}
};

template <class Work>
void note_fault(Encoded& result, const Work& work) {
  try {
    work();
  } catch (const Refusal& refusal) {
    result.fault = refusal.what();
    result.blames_record = dynamic_cast<const SetupRefusal*>(&refusal) == nullptr;
  }
}

std::vector<ByteRange> trained_ranges(const ChatContent& chat, const RenderedChat& rendered) {
  std::vector<ByteRange> ranges;
  size_t done = 0;
  for (size_t i = 0; i < rendered.answers.size(); ++i) {
    if (chat.trains_rest) ranges.push_back({done, rendered.answers[i].begin});
    if (chat.answers.at(i)) ranges.push_back(rendered.answers[i]);
    for (const ByteRange& result : rendered.enclosed_results) {
      if (chat.trains_rest || !chat.answers[i]) break;
      if (result.begin >= ranges.back().begin && result.end <= ranges.back().end)
        ranges.push_back({result.end, std::exchange(ranges.back().end, result.begin)});
    }
    done = rendered.answers[i].end;
  }
  if (chat.trains_rest) ranges.push_back({done, rendered.text.size()});
  return ranges;
}

void check_reasoning_kept(const std::string& reasoning, const RenderedChat& rendered) {
  const size_t found = rendered.text.rfind(reasoning, rendered.answers.back().end);
  if (found != std::string::npos && found + reasoning.size() > rendered.answers.back().begin) return;
  refuse(
      "the chat template drops the reasoning of the last answer, so it would not be trained. Name a template that "
      "keeps "
      R"(it with data.chat_template; for one that knows no reasoning, data.reasoning = "inline" puts it into the answer. )"
      R"(data.reasoning = "drop" trains the answers alone)");
}

}  // namespace

ChatTemplates EncoderSetup::templates() const {
  return own_template ? ChatTemplates{own_template, {}} : tokenizer.get()->settings().templates;
}

std::string EncoderSetup::template_text() const {
  const ChatTemplates all = templates();
  return all.usual.value_or("") + all.with_tools.value_or("");
}

const Tokenizer& RecordEncoder::tokenizer() const {
  try {
    return *setup_.tokenizer.get();
  } catch (const Refusal& refusal) {
    throw SetupRefusal(refusal);
  }
}

bool RecordEncoder::has_template() const { return setup_.own_template || tokenizer().settings().templates.usual; }

ChatRenderer& RecordEncoder::renderer() {
  try {
    if (!renderer_) {
      renderer_ = std::make_unique<ChatRenderer>(tokenizer(), setup_.templates(), setup_.date,
                                                 setup_.source.template_arguments, &setup_.pythons);
    }
  } catch (const Refusal& refusal) {
    throw SetupRefusal(refusal);
  }
  return *renderer_;
}

const TemplateMarks& RecordEncoder::marks() {
  if (!marks_) marks_ = marks_of(renderer(), tokenizer());
  return *marks_;
}

Content RecordEncoder::content_in(const Record& record) {
  if (record.kind == Record::Kind::fault) refuse("{}", record.body);
  if (record.kind == Record::Kind::text) return {"text", PlainContent{record.body, 0, true}};
  return read_content(record.body, {setup_.source, setup_.vocabulary, [this] { return has_template(); },
                                    [this]() -> const TemplateMarks& { return marks(); }});
}

// The template is asked last, since raw text otherwise needs no Python.
bool RecordEncoder::ends_in_terminator(std::string_view text) {
  if (!added_tokens_) added_tokens_ = tokenizer().added_tokens();
  if (!text.ends_with('>') && !text.ends_with(']')) return false;
  if (std::ranges::none_of(*added_tokens_, [&](const std::string& token) { return text.ends_with(token); }))
    return false;
  const auto& special = tokenizer().settings().special_tokens;
  if (special.contains("eos_token") && text.ends_with(special.at("eos_token"))) return true;
  return has_template() && !marks().terminator.empty() && text.ends_with(marks().terminator);
}

Example RecordEncoder::labelled(Encoding encoding, bool all) const {
  Example example{encoding.ids, std::move(encoding.ids)};
  for (size_t i = 0; i < example.tokens.size(); ++i) {
    if (example.tokens[i] >= setup_.vocabulary) {
      refuse("the tokenizer gives the id {}, but the model has {} tokens. Check that they belong together",
             example.tokens[i], setup_.vocabulary);
    }
    if (!all && !encoding.marked[i]) example.labels[i] = ignored_label;
  }
  return example;
}

Example RecordEncoder::encode_plain(const PlainContent& plain, Passage passage) {
  ByteRange trained{plain.prompt_bytes, plain.text.size()};
  const std::string_view written = trimmed_end(plain.text);
  if (passage.ends && !setup_.source.legacy && written.size() > trained.begin && ends_in_terminator(written)) {
    passage.ends = false;
    trained.end = written.size();
  }
  return labelled(tokenizer().encode_document(plain.text, {&trained, 1}, passage), plain.prompt_bytes == 0);
}

Example RecordEncoder::encode_chat(const ChatContent& chat, const RenderedChat& rendered) const {
  if (!rendered.fault.empty()) refuse("{}", rendered.fault);
  if (!chat.reasoning.empty()) check_reasoning_kept(chat.reasoning, rendered);
  return labelled(tokenizer().encode(rendered.text, trained_ranges(chat, rendered)), false);
}

std::vector<Encoded> RecordEncoder::encode(std::span<const Record> records) {
  std::vector<Encoded> results(records.size());
  struct WaitingChat {
    Encoded& result;
    Example& example;
    ChatContent content;
  };
  std::vector<WaitingChat> chats;
  std::vector<std::string> questions;
  for (size_t i = 0; i < records.size(); ++i) {
    Encoded& result = results[i];
    const auto encode_into = [&](Example& example, Content::Body& body) {
      if (auto* ready = std::get_if<Example>(&body)) {
        example = std::move(*ready);
      } else if (const auto* plain = std::get_if<PlainContent>(&body)) {
        result.is_document = plain->is_document;
        example = encode_plain(*plain, records[i].passage);
      } else {
        result.is_chat = true;
        chats.push_back({result, example, std::get<ChatContent>(std::move(body))});
        questions.push_back(std::move(chats.back().content.json));
      }
    };
    note_fault(result, [&] {
      Content content = content_in(records[i]);
      result.form = content.form;
      result.unused = std::move(content.unused);
      encode_into(result.example, content.body);
      if (content.rejected) encode_into(result.rejected.emplace(), *content.rejected);
    });
  }
  std::vector<RenderedChat> rendered;
  if (!chats.empty()) note_fault(chats.front().result, [&] { rendered = renderer().render(questions); });
  for (size_t i = 0; i < rendered.size(); ++i) {
    note_fault(chats[i].result, [&] { chats[i].example = encode_chat(chats[i].content, rendered[i]); });
  }
  note_progress();
  return results;
}

}  // namespace pptrain
