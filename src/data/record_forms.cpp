#include "record_forms.hpp"

#include "pptrain/core/error.hpp"
#include "pptrain/text/chat.hpp"
#include "token_record.hpp"

namespace pptrain {
namespace {

void require_fields(const Fields& record, FieldNames names) {
  for (const char* name : names) {
    if (has_any(record, {name})) continue;
    refuse(R"({0} is missing. {1}. Fill it in, or name the field that holds it with data.columns.{0} = "NAME")", name,
           describe_fields(record));
  }
}

Content read_tokens(const Fields& record, const FormContext& context) {
  return {"token ids", read_token_record(record, context.vocabulary)};
}

Content read_turns(std::string_view form, const Fields& record, FieldNames names, const FormContext& context) {
  Conversation conversation(record, context.source);
  conversation.add_turns(record, first_present(record, names));
  return {form, conversation.finish()};
}

Content read_messages(const Fields& record, const FormContext& context) {
  return read_turns("messages", record, {"messages", "interactions"}, context);
}

Content read_sharegpt(const Fields& record, const FormContext& context) {
  return read_turns("ShareGPT", record, {"conversations", "conversation"}, context);
}

Content read_document(const Fields& record, const FormContext& /*context*/) {
  return {"text", PlainContent{string_of(record, first_present(record, {"text", "content"})), 0, true}};
}

PlainContent plain_exchange(const Fields& record, std::string prompt, const std::string& answer,
                            const DataSource& source) {
  if (!unpacked(record, "tools").empty()) refuse("tools need a chat template. Set data.as_chat = true");
  const std::string system = optional_text_of(record, first_present(record, {"system", "system_prompt"}));
  if (!system.empty()) prompt.insert(0, system + "\n\n");
  return {prompt + answer, source.train_on == TrainOn::all ? 0 : prompt.size()};
}

bool goes_as_chat(const FormContext& context) {
  return context.source.as_chat ? *context.source.as_chat : context.has_template();
}

/// The prompt that Stanford's Alpaca was trained with.
std::string alpaca_prompt(const std::string& instruction, const std::string& input) {
  return fmt::format(
      "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
      "### Instruction:\n{}\n\n{}### Response:\n",
      input.empty() ? "" : ", paired with an input that provides further context", instruction,
      input.empty() ? "" : "### Input:\n" + input + "\n\n");
}

Content read_alpaca(const Fields& record, const FormContext& context) {
  require_fields(record, {"instruction", "output"});
  const std::string instruction = text_of(record, "instruction");
  const std::string input = optional_text_of(record, "input");
  const std::string output = text_of(record, "output");
  const Fields history = unpacked(record, "history");
  if (!goes_as_chat(context)) {
    if (!history.empty()) refuse("history has no place in the Alpaca prompt. Use a chat template");
    return {"Alpaca, in the Alpaca prompt",
            plain_exchange(record, alpaca_prompt(instruction, input), output, context.source)};
  }
  Conversation conversation(record, context.source);
  for (const Fields& pair : history) {
    if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
      refuse("history must be a list of pairs, each an instruction and its output");
    }
    conversation.add_exchange(pair[0], pair[1]);
  }
  conversation.add_exchange(instruction + (instruction.empty() || input.empty() ? "" : "\n\n") + input, output);
  return {"Alpaca, as a chat", conversation.finish()};
}

Content read_completion(const Fields& record, const FormContext& context) {
  require_fields(record, {"prompt", "completion"});
  if (value_of(record, "label") == false) {
    refuse("its label is false, which marks a completion that was rejected. Take such records out");
  }
  const bool has_turns = value_of(record, "prompt").is_array();
  if (!has_turns && !context.source.as_chat.value_or(false)) {
    return {"prompt and completion, as plain text",
            plain_exchange(record, text_of(record, "prompt"), text_of(record, "completion"), context.source)};
  }
  Conversation conversation(record, context.source);
  if (has_turns) {
    conversation.add_turns(record, "prompt", context.source.train_on == TrainOn::all);
    conversation.add_turns(record, "completion");
  } else {
    conversation.add_exchange(text_of(record, "prompt"), text_of(record, "completion"));
  }
  return {"prompt and completion, as a chat", conversation.finish()};
}

/// One answer of a pair: a text, a turn, or a list of turns, which may hold the prompt too.
Content::Body read_answer(Fields record, const char* name, const FormContext& context) {
  const char* prompt = first_present(record, {"prompt", "conversations", "question", "instruction", "input"});
  const Fields answer = value_of(record, name);
  const bool has_turns = value_of(record, prompt).is_array();
  const auto question = [&] {
    const std::string input = std::string_view(prompt) == "instruction" ? optional_text_of(record, "input") : "";
    return text_of(record, prompt) + (input.empty() ? "" : "\n\n" + input);
  };
  if (!has_turns && !answer.is_structured() && !goes_as_chat(context)) {
    return plain_exchange(record, question(), text_of(record, name), context.source);
  }
  if (answer.is_object()) record[name] = Fields::array({answer});
  if (!answer.is_structured()) record[name] = Fields::array({chat_message("assistant", text_of(record, name))});
  record["only_last"] = true;
  Conversation conversation(record, context.source);
  const bool holds_prompt = !record[name].empty() && !is_answer(record[name][0], fmt::format("{}[0].", name));
  if (!holds_prompt && !has_turns) record[prompt] = Fields::array({chat_message("user", question())});
  if (!holds_prompt) conversation.add_turns(record, prompt);
  conversation.add_turns(record, name);
  return conversation.finish();
}

Content read_pair(const Fields& record, const FormContext& context) {
  require_fields(record, {"chosen", "rejected"});
  return {"preference pairs", read_answer(record, "chosen", context), read_answer(record, "rejected", context)};
}

struct Form {
  RecordForm form;
  const char* sign;  ///< the field that tells it
  Content (*read)(const Fields&, const FormContext&);
};

/// The first that fits decides. To add a form, add its reader and a row.
constexpr auto record_forms = std::to_array<Form>({{RecordForm::tokens, "input_ids", read_tokens},
                                                   {RecordForm::messages, "messages", read_messages},
                                                   {RecordForm::text, "text", read_document},
                                                   {RecordForm::preference, "rejected", read_pair},
                                                   {RecordForm::messages, "interactions", read_messages},
                                                   {RecordForm::sharegpt, "conversations", read_sharegpt},
                                                   {RecordForm::sharegpt, "conversation", read_sharegpt},
                                                   {RecordForm::completion, "completion", read_completion},
                                                   {RecordForm::alpaca, "instruction", read_alpaca},
                                                   {RecordForm::completion, "prompt", read_completion},
                                                   {RecordForm::alpaca, "output", read_alpaca},
                                                   {RecordForm::text, "content", read_document}});

const Form& form_of(const Fields& record, const DataSource& source) {
  const auto* chosen = std::ranges::find_if(record_forms, [&](const Form& form) {
    if (source.format) return form.form == source.format;
    return source.columns.contains(form.sign) || source.formats.contains(form.sign);
  });
  if (chosen != record_forms.end()) return *chosen;

  const auto* found = std::ranges::find_if(record_forms, [&](const Form& form) {
    return has_any(record, {form.sign}) && (form.form != RecordForm::preference || has_any(record, {"chosen"}));
  });
  if (found == record_forms.end() || (found->form == RecordForm::text && has_any(record, {"role"}))) {
    refuse(
        "it has no field that pptrain knows, such as messages, conversations, instruction, prompt or text. {}. Name "
        R"(yours as in data.columns.prompt = "question", or with a format string. In a CSV file, the first row must name the columns)",
        describe_fields(record));
  }
  return *found;
}

}  // namespace

Content read_content(std::string_view json, const FormContext& context) {
  Fields record = parse_fields(json, "it");
  if (!record.is_object()) refuse("it is a JSON {}, but a record is an object", record.type_name());
  add_mapped_fields(context.source, record);
  return form_of(record, context.source).read(record, context);
}

}  // namespace pptrain
