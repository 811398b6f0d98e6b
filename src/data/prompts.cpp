#include "pptrain/data/prompts.hpp"

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "reasoning.hpp"
#include "record_forms.hpp"
#include "record_reader.hpp"
#include "source_files.hpp"

namespace pptrain {
namespace {

DataSource without_answer_fields(DataSource source) {
  for (const char* name : {"completion", "output", "chosen", "rejected"}) {
    source.columns.erase(name);
    source.formats.erase(name);
  }
  if (source.format == RecordForm::preference) source.format.reset();
  return source;
}

DataSource without_field_names(DataSource source) {
  source.columns.clear();
  source.formats.clear();
  source.format.reset();
  return source;
}

/// The forms of an exchange need an answer, so a record that has only its prompt gets one, which is then cut off.
std::string with_stand_in_answer(std::string_view json, const DataSource& source) {
  Fields record = parse_fields(json, "it");
  const auto has = [&](const char* name) { return is_filled(value_of(record, name)) || source.maps(name); };
  if (record.is_object() && std::ranges::any_of(prompt_names, has) && std::ranges::none_of(answer_names, has)) {
    const bool has_turns = value_of(record, "prompt").is_array();
    record[has("prompt") ? "completion" : "output"] =
        has_turns ? Fields::array({chat_message("assistant", "-")}) : Fields("-");
  }
  return json_text(record);
}

/// Asks the template for all before the last answer, and for the start of one.
std::string opened_chat(const ChatContent& chat) {
  Fields request = parse_fields(chat.json, "it");
  Fields& messages = request.at("messages");
  if (!messages.empty() && messages.back().at("role") == "assistant") messages.erase(messages.size() - 1);
  if (messages.empty()) refuse("it has an answer, but no turn before it. Add the question");
  request["open"] = true;
  return json_text(request);
}

class PromptReader {
 public:
  PromptReader(const DataSource& source, const PromptSetup& setup, PythonPool& pythons)
      : setup_(setup),
        pythons_(pythons),
        sources_{source, without_answer_fields(source), without_field_names(source)} {}

  PromptRecord read(const Record& record) {
    if (record.kind == Record::Kind::fault) refuse("{}", record.body);
    if (!record.passage.ends) refuse("it is too long for one prompt. Give records in JSON Lines");
    PromptRecord prompt{record.kind == Record::Kind::text ? json_text({{"text", record.body}}) : record.body};
    const Content content = record.kind == Record::Kind::text ? Content{"text", PlainContent{record.body, 0, true}}
                                                              : content_of(record.body);
    if (const auto* example = std::get_if<Example>(&content.body)) {
      const auto before = part_last_answer({example->tokens, example->labels}).prompt;
      prompt.form = PromptForm::ids;
      prompt.tokens = before.empty() ? example->tokens : std::vector(before.begin(), before.end());
    } else if (const auto* plain = std::get_if<PlainContent>(&content.body)) {
      const std::string_view text = plain->text;
      prompt.form = PromptForm::text;
      prompt.tokens =
          setup_.tokenizer()
              .encode_document(plain->is_document ? text : text.substr(0, plain->prompt_bytes), {}, {true, false})
              .ids;
      if (!plain->is_document && !sources_[0].as_chat && setup_.templates.usual && !looks_templated(text))
        ++untemplated;
    } else {
      const RenderedChat open = renderer().render(std::array{opened_chat(std::get<ChatContent>(content.body))})[0];
      if (!open.fault.empty()) refuse("{}", open.fault);
      prompt.tokens = setup_.tokenizer().encode(open.text).ids;
    }
    if (prompt.tokens.empty()) refuse("its prompt is empty. Give some text");
    return prompt;
  }

  int64_t untemplated = 0;  ///< prompts that the config has left to pass as plain text

 private:
  /// As a training record; else as one without its answer; else without the names that the config gives its fields.
  Content content_of(const std::string& json) {
    std::exception_ptr first_refusal;
    for (const DataSource& source : sources_) {
      try {
        return read_content(first_refusal ? with_stand_in_answer(json, source) : json,
                            {source, setup_.vocabulary, [this] { return setup_.templates.usual.has_value(); },
                             [this]() -> const TemplateMarks& { return marks(); }});
      } catch (const Refusal&) {
        if (!first_refusal) first_refusal = std::current_exception();
      }
    }
    std::rethrow_exception(first_refusal);
  }

  ChatRenderer& renderer() {
    if (!renderer_)
      renderer_.emplace(setup_.tokenizer(), setup_.templates, today(), sources_[0].template_arguments, &pythons_);
    return *renderer_;
  }
  const TemplateMarks& marks() {
    if (!marks_) marks_ = marks_of(renderer(), setup_.tokenizer());
    return *marks_;
  }

  const PromptSetup& setup_;
  PythonPool& pythons_;
  std::array<DataSource, 3> sources_;
  std::optional<ChatRenderer> renderer_;
  std::optional<TemplateMarks> marks_;
};

}  // namespace

std::string PromptRecord::with(const ChatJson& added) const {
  Fields record = parse_fields(json, "it");
  if (Fields own = value_of(record, "output"); is_filled(own)) record.emplace("expected_output", std::move(own));
  record.update(added);
  return json_text(record);
}

std::vector<PromptRecord> read_prompts(const fs::path& path, DataSource like, const PromptSetup& setup) {
  note_progress("reading the prompts");
  DataSource place;
  place.path = path;
  like.file_type.reset();
  like.train_on = TrainOn::assistant;
  PythonPool pythons;
  PromptReader reader(like, setup, pythons);
  std::vector<PromptRecord> prompts;
  for (const fs::path& file : list_data_files(place, false).read) {
    const auto records = open_records(file, like, pythons);
    for (; const auto record = records->next(); note_progress()) {
      try {
        prompts.push_back(reader.read(*record));
      } catch (const Refusal& refusal) {
        refuse_record(file, *record, refusal.what());
      }
    }
  }
  if (prompts.empty()) refuse("{} has no records. Check --prompts", path.string());
  if (reader.untemplated > 0) {
    log("{} prompts pass as plain text, as they would in training. For the chat template, add --set data.as_chat=true",
        reader.untemplated);
  }
  return prompts;
}

PromptAndAnswer part_last_answer(const ExampleView& example) {
  size_t end = example.labels.size();
  while (end > 0 && example.labels[end - 1] == ignored_label) --end;
  size_t begin = end;
  while (begin > 0 && example.labels[begin - 1] != ignored_label) --begin;
  return {example.tokens.first(begin), example.tokens.subspan(begin, end - begin)};
}

std::string_view final_answer(std::string_view text) { return trimmed(part_reasoning(text).answer); }

}  // namespace pptrain
