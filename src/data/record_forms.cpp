#include "record_forms.hpp"

#include "form_choice.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/text/chat.hpp"
#include "reasoning.hpp"
#include "standard_record.hpp"
#include "token_record.hpp"
#include "turns.hpp"

namespace pptrain {
namespace {

Content read_tokens(const Fields& record, const FormContext& context) {
  return {"token ids", read_token_record(record, context.vocabulary)};
}

Content read_turns(std::string_view form, const Fields& record, FieldNames names, const FormContext& context) {
  Conversation conversation(record, context.source);
  conversation.add_turns(record, first_present(record, names));
  return {form, conversation.finish(context.marks)};
}

Content read_document(const Fields& record) {
  return {"text", PlainContent{string_of(record, first_present(record, {"text", "content"})), 0, true}};
}

PlainContent plain_exchange(const Fields& record, std::string prompt, std::string answer, const DataSource& source) {
  for (const char* name : {"tools", "history"}) {
    if (unpacked(record, name).empty()) continue;
    refuse(
        R"(its {0} can be trained only through a chat template. Set data.as_chat = true, or data.ignore_fields = ["{0}"])",
        name);
  }
  const std::string reasoning = optional_text_of(record, "reasoning_content");
  if (answer.find(trimmed(reasoning)) == std::string::npos) {
    if (source.reasoning != Reasoning::inline_block) {
      refuse(R"(its reasoning has no place in plain text. Set data.reasoning = "inline" to train it, or "drop")");
    }
    answer = with_reasoning(reasoning, answer);
  }
  if (source.reasoning == Reasoning::drop) answer = std::string(part_reasoning(answer).answer);
  const std::string system = optional_text_of(record, first_present(record, {"system", "system_prompt"}));
  if (system.empty() || source.legacy || !looks_templated(prompt)) {
    if (!system.empty()) prompt.insert(0, system + "\n\n");
  } else if (prompt.find(trimmed(system)) == std::string::npos) {
    refuse(
        R"(its prompt has been through a chat template without its system prompt. Put that in, or set data.ignore_fields = ["system"])");
  }
  return {prompt + answer, source.train_on == TrainOn::all ? 0 : prompt.size()};
}

bool goes_as_chat(const FormContext& context) {
  return context.source.as_chat ? *context.source.as_chat : context.has_template();
}

/// A prompt that has been through the template needs only its answer, and the terminator after that.
std::optional<PlainContent> templated_exchange(const Fields& record, const std::string& prompt, std::string answer,
                                               const FormContext& context) {
  if (context.source.legacy) return std::nullopt;
  if (!goes_as_chat(context)) {
    return looks_templated(prompt) ? std::optional(plain_exchange(record, prompt, answer, context.source))
                                   : std::nullopt;
  }
  const TemplateMarks& marks = context.marks();
  if (!marks.wrote(prompt)) return std::nullopt;
  if (marks.bare(answer).size() == answer.size()) answer += marks.terminator;
  return plain_exchange(record, prompt, answer, context.source);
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
  const std::string question = instruction + (instruction.empty() || input.empty() ? "" : "\n\n") + input;
  if (auto plain = templated_exchange(record, question, output, context)) {
    return {"Alpaca, templated already", std::move(*plain)};
  }
  if (!goes_as_chat(context)) {
    return {"Alpaca, in the Alpaca prompt",
            plain_exchange(record, alpaca_prompt(instruction, input), output, context.source)};
  }
  Conversation conversation(record, context.source);
  conversation.add_exchange(question, output);
  return {"Alpaca, as a chat", conversation.finish(context.marks)};
}

Content read_completion(const Fields& record, const FormContext& context) {
  require_fields(record, {"prompt", "completion"});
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
    const std::string prompt = text_of(record, "prompt");
    const std::string completion = text_of(record, "completion");
    if (auto plain = templated_exchange(record, prompt, completion, context)) {
      return {"prompt and completion, templated already", std::move(*plain)};
    }
    conversation.add_exchange(prompt, completion);
  }
  return {"prompt and completion, as a chat", conversation.finish(context.marks)};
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
  if (!has_turns && !answer.is_structured()) {
    if (auto plain = templated_exchange(record, question(), text_of(record, name), context)) return std::move(*plain);
    if (!goes_as_chat(context)) return plain_exchange(record, question(), text_of(record, name), context.source);
  }
  if (answer.is_object()) record[name] = Fields::array({answer});
  if (!answer.is_structured()) record[name] = Fields::array({chat_message("assistant", text_of(record, name))});
  record["only_last"] = true;
  Conversation conversation(record, context.source);
  const bool holds_prompt = !record[name].empty() && !is_answer(record[name][0], fmt::format("{}[0].", name));
  if (!holds_prompt && !has_turns) record[prompt] = Fields::array({chat_message("user", question())});
  if (!holds_prompt) conversation.add_turns(record, prompt);
  conversation.add_turns(record, name);
  return conversation.finish(context.marks);
}

Content read_pair(const Fields& record, const FormContext& context) {
  require_fields(record, {"chosen", "rejected"});
  return {"preference pairs", read_answer(record, "chosen", context), read_answer(record, "rejected", context)};
}

Content read_form(RecordForm form, const Fields& record, const FormContext& context) {
  switch (form) {
    case RecordForm::tokens:
      return read_tokens(record, context);
    case RecordForm::messages:
      return read_turns("messages", record, {"messages", "interactions"}, context);
    case RecordForm::sharegpt:
      return read_turns("ShareGPT", record, {"conversations", "conversation"}, context);
    case RecordForm::alpaca:
      return read_alpaca(record, context);
    case RecordForm::completion:
      return read_completion(record, context);
    case RecordForm::preference:
      return read_pair(record, context);
    default:
      return read_document(record);
  }
}

/// Checkpoints from before the field rules hold a digest of this reading, so it must never change.
Content read_legacy(Fields record, const FormContext& context) {
  round_long_integers(record);
  add_mapped_fields(context.source, record);
  const RecordForm form = first_form(record, context.source);
  record.erase("reasoning_content");
  record.erase("chat_template_kwargs");
  if (form != RecordForm::alpaca) record.erase("history");
  if (form == RecordForm::completion && value_of(record, "label") == false) refuse("its label is false");
  return read_form(form, record, context);
}

}  // namespace

Content read_content(std::string_view json, const FormContext& context) {
  Fields record = parse_fields(json, "it");
  if (!record.is_object()) refuse("it is a JSON {}, but a record is an object", record.type_name());
  if (context.source.legacy) return read_legacy(std::move(record), context);
  const std::vector<std::string> origins = add_mapped_fields(context.source, record);
  for (const std::string& origin : origins) {
    if (!context.source.maps(origin)) record.erase(origin);
  }
  UnusedFields unused;
  const StandardRecord standard = standardize(std::move(record), context.source, unused);
  std::erase_if(unused.unread, [&](const std::string& name) { return std::ranges::count(origins, name + ".") > 0; });
  Content content = read_form(standard.form, standard.fields, context);
  content.unused = std::move(unused);
  return content;
}

}  // namespace pptrain
