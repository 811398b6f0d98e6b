#include "form_choice.hpp"

#include "pptrain/base/error.hpp"
#include "turns.hpp"

namespace pptrain {
namespace {

struct FormSign {
  RecordForm form;
  const char* field;
};

constexpr auto form_signs = std::to_array<FormSign>({{RecordForm::tokens, "input_ids"},
                                                     {RecordForm::messages, "messages"},
                                                     {RecordForm::text, "text"},
                                                     {RecordForm::preference, "rejected"},
                                                     {RecordForm::messages, "interactions"},
                                                     {RecordForm::sharegpt, "conversations"},
                                                     {RecordForm::sharegpt, "conversation"},
                                                     {RecordForm::completion, "completion"},
                                                     {RecordForm::alpaca, "instruction"},
                                                     {RecordForm::completion, "prompt"},
                                                     {RecordForm::alpaca, "output"},
                                                     {RecordForm::text, "content"}});

std::optional<RecordForm> configured_form(const DataSource& source) {
  if (source.format) return source.format;
  const auto* mapped = std::ranges::find_if(form_signs, [&](const FormSign& sign) { return source.maps(sign.field); });
  return mapped == form_signs.end() ? std::nullopt : std::optional(mapped->form);
}

bool is_pair(const FieldSet& record) {
  return std::ranges::any_of(rejected_names, [&](const char* name) {
    const Fields& rejected = record[name];
    if (rejected.is_null()) return false;
    const char* chosen = record.find(chosen_names);
    if (chosen && !record[chosen].is_boolean()) return true;
    const bool is_flag = std::string_view(name) == "rejected" && (as_flag(rejected) || rejected.is_number());
    return is_filled(rejected) && !is_flag;
  });
}

/// Raw text would train the prompt, or lack the answer.
void check_text_is_all(const FieldSet& record) {
  const char* answer = record.find(std::array{"output", "response", "completion", "answer", "solution"});
  if (!answer || !record[answer].is_string()) return;
  const std::string& text = string_of(record.all(), first_present(record.all(), {"text", "content"}));
  if (!record.find(prompt_names) && text.find(string_of(record.all(), answer)) != std::string::npos) return;
  record.refuse_field(answer, "looks like an answer, but the record would be trained as raw text",
                      "Name the prompt and the answer with data.columns.prompt and data.columns.completion");
}

std::optional<RecordForm> exchange_form(const FieldSet& record) {
  const Fields& fields = record.all();
  const char* prompt = record.find(prompt_names);
  if (has_any(fields, {"prompt"}) && has_any(fields, {"completion"}) && (prompt || is_filled(record["completion"]))) {
    return RecordForm::completion;
  }
  // An answer that is empty is refused, unless the record has its tokens.
  const auto has_answer = [&](const char* name) {
    return is_filled(record[name]) || (fields.contains(name) && !is_filled(record["input_ids"]));
  };
  if (!prompt || std::ranges::none_of(answer_names, has_answer)) return std::nullopt;
  const bool lacks_completion = !record.find(answer_names) && std::string_view(prompt) == "prompt";
  return lacks_completion || record[prompt].is_array() ? RecordForm::completion : RecordForm::alpaca;
}

}  // namespace

const char* turn_list_in(const FieldSet& record) {
  const auto* found = std::ranges::find_if(turn_list_names, [&](const char* name) {
    const Fields& value = record[name];
    return holds_turns(value) || (value.is_string() && value.get_ref<const std::string&>().starts_with("[{"));
  });
  return found == turn_list_names.end() ? nullptr : *found;
}

RecordForm richest_form(const FieldSet& record, const DataSource& source) {
  if (const auto configured = configured_form(source)) {
    const bool maps_answer = std::ranges::any_of(std::array{"input_ids", "text", "completion", "output"},
                                                 [&](const char* field) { return source.maps(field); });
    return !source.format && !maps_answer && is_pair(record) ? RecordForm::preference : *configured;
  }
  if (is_pair(record)) return RecordForm::preference;
  const bool has_tokens = is_filled(record["input_ids"]);
  if (has_tokens && (is_filled(record["labels"]) || record.find(training_flag_names))) return RecordForm::tokens;
  if (const char* turns = turn_list_in(record)) {
    return std::string_view(turns).starts_with("conversation") ? RecordForm::sharegpt : RecordForm::messages;
  }
  if (const auto form = exchange_form(record)) return *form;
  if (has_tokens) return RecordForm::tokens;
  const bool has_text = is_filled(record["text"]) && !has_any(record.all(), {"role"});
  const RecordForm form = has_text ? RecordForm::text : first_form(record.all(), source);
  if (form == RecordForm::text) check_text_is_all(record);
  return form;
}

RecordForm first_form(const Fields& record, const DataSource& source) {
  if (const auto configured = configured_form(source)) return *configured;
  const auto* found = std::ranges::find_if(form_signs, [&](const FormSign& sign) {
    return has_any(record, {sign.field}) && (sign.form != RecordForm::preference || has_any(record, {"chosen"}));
  });
  if (found == form_signs.end() || (found->form == RecordForm::text && has_any(record, {"role"}))) {
    refuse(
        "it has no field that pptrain knows, such as messages, conversations, instruction, prompt or text. {}. Name "
        R"(yours as in data.columns.prompt = "question", or with a format string. In a CSV file, the first row must name the columns)",
        describe_fields(record));
  }
  return found->form;
}

}  // namespace pptrain
