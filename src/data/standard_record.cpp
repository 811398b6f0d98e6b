#include "standard_record.hpp"

#include "form_choice.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/text/chat.hpp"
#include "token_record.hpp"
#include "turns.hpp"

namespace pptrain {
namespace {

const Fields& content_in(const Fields& turn) { return value_of(turn, content_name(turn)); }

bool is_among(const Fields& turns, const Fields& content) {
  return std::ranges::any_of(turns, [&](const Fields& turn) { return content_in(turn) == content; });
}

bool is_said(const Fields& turns, const std::string& text) {
  return std::ranges::any_of(turns, [&](const Fields& turn) {
    const Fields& content = content_in(turn);
    return !content.is_string() || content.get_ref<const std::string&>().find(trimmed(text)) != std::string::npos;
  });
}

void append(Fields& turns, const Fields& more) { turns.insert(turns.end(), more.begin(), more.end()); }

/// A completion that goes on from the end of its prompt must stay beside it.
std::string with_passages(const std::string& task, const std::string& passages, const std::string& completion) {
  if (passages.empty()) return task;
  const bool goes_on = trimmed_end(task).size() < task.size() || completion.starts_with(' ');
  return goes_on ? passages + "\n\n" + task : task + "\n\n" + passages + "\n";
}

/// Takes off all that follows the last user turn, as ms-swift does for a rejected_response.
Fields take_last_answer(Fields& turns) {
  auto start = turns.end();
  while (start != turns.begin() && role_of(*(start - 1)) != "user" && role_of(*(start - 1)) != "system") --start;
  Fields answer = Fields::array_t(start, turns.end());
  turns.erase(start, turns.end());
  return answer;
}

class Standardizer {
 public:
  Standardizer(Fields record, const DataSource& source, UnusedFields& unused)
      : record_(std::move(record), "", unused), source_(source), unused_(unused) {
    record_.ignore(source);
    standard_.get_ref<Fields::object_t&>().reserve(8);  // growing would copy the values
  }

  StandardRecord run() {
    const RecordForm form = richest_form(record_, source_);
    read(form);
    if (const auto [trained, flag] = record_.take_training_flag(); !trained) {
      record_.refuse_field(flag, "marks it as not to be trained", "Take such records out");
    }
    if (as_flag(record_["rejected"]) == true)
      record_.refuse_field("rejected", "marks a bad answer", "Take such records out");
    record_.check_rest();
    return {form, std::move(standard_)};
  }

 private:
  void read(RecordForm form) {
    if (form == RecordForm::tokens) {
      standard_ = take_token_fields(record_);
      return;
    }
    if (form == RecordForm::text) return read_text();
    if (form == RecordForm::preference) {
      read_pair();
    } else {
      form == RecordForm::messages || form == RecordForm::sharegpt ? read_chat(form) : read_exchange(form);
      put("reasoning_content", take_reasoning(record_, source_));
    }
    read_setting();
  }

  void put(const char* name, Fields value) {
    if (!value.is_null()) standard_[name] = std::move(value);
  }
  Fields turns_of(const char* name) { return take_turns(record_, name, source_, unused_); }

  /// The first of `preferred` and `others` that the record has.
  const char* required(const char* preferred, NameList others) const {
    if (is_filled(record_[preferred])) return preferred;
    const char* other = record_.find(others);
    // An empty instruction stands before its input.
    if (other && (record_[preferred].is_null() || std::string_view(other) != "input")) return other;
    require_fields(record_.all(), {preferred});
    return preferred;
  }

  void read_text() {
    const char* name = first_present(record_.all(), {"text", "content"});
    put(name, record_.take(name));
    // Raw text has no answer to be marked as bad, so a number or a word names its class.
    const Fields& label = record_["label"];
    const bool says_false = label == false || label == "false" || label == "False" || label == "FALSE";
    if (!says_false) record_.pass_over("label");
  }

  void read_chat(RecordForm form) {
    const char* name = form == RecordForm::messages ? first_present(record_.all(), {"messages", "interactions"})
                                                    : first_present(record_.all(), {"conversations", "conversation"});
    if (!source_.format && !source_.maps("messages") && turn_list_in(record_)) name = turn_list_in(record_);
    Fields turns = turns_of(name);
    const char* answer = record_.find(answer_names);
    if (answer && !turns.empty() && !is_answer(turns.back(), fmt::format("{}[{}].", name, turns.size() - 1))) {
      append(turns, as_turns(answer, "assistant"));
    }
    put(name, std::move(turns));
  }

  Fields as_turns(const char* name, std::string_view role) {
    if (holds_turns(record_[name])) return turns_of(name);
    return Fields::array({chat_message(role, record_.take_text(name))});
  }

  /// What belongs in the prompt beside the field `name`, whose text is `task`, and is not part of it yet.
  std::string take_passages(const char* name, const std::string& task) {
    std::string passages;
    for (const char* other : passage_names) {
      if (!is_filled(record_[other]) || source_.formats.contains("prompt")) continue;
      if (!is_text(record_[other])) record_.refuse_field(other, "belongs in the prompt, but is no text", "Make it one");
      const std::string text = record_.take_text(other);
      const bool is_alpaca_input = std::string_view(name) == "instruction" && std::string_view(other) == "input";
      if (!is_alpaca_input && (task + passages).find(text) != std::string::npos) continue;
      passages += (passages.empty() ? "" : "\n\n") + text;
    }
    return passages;
  }

  void read_instruction(const char* name) {
    const std::string task = record_.take_text(name);
    put("input", take_passages(name, task));
    put("instruction", task);
  }

  void read_exchange(RecordForm form) {
    const bool completes = form == RecordForm::completion;
    const char* prompt = required(completes ? "prompt" : "instruction", prompt_names);
    const char* answer = required(completes ? "completion" : "output", answer_names);
    if (holds_turns(record_[prompt]) || record_[answer].is_array()) {
      put("prompt", as_turns(prompt, "user"));
      put("completion", as_turns(answer, "assistant"));
      return;
    }
    put(completes ? "completion" : "output", record_.take_text(answer));
    if (!completes) return read_instruction(prompt);
    const std::string task = record_.take_text(prompt);
    const bool is_also_alpaca = is_filled(record_["instruction"]) && is_filled(record_["output"]);
    const std::string passages = is_also_alpaca ? "" : take_passages(prompt, task);
    put("prompt", with_passages(task, passages, string_of(standard_, "completion")));
  }

  Fields pair_answer(const char* name) {
    return holds_turns(record_[name]) ? turns_of(name) : Fields(record_.take_text(name));
  }

  /// The turns before a pair's answers, or null if it has a plain prompt or none. `own_answer` is what they end in.
  Fields take_prompt_turns(Fields& own_answer) {
    const char* prompt = record_.find(prompt_names);
    if (prompt && holds_turns(record_[prompt])) return turns_of(prompt);
    const char* list = turn_list_in(record_);
    if (!list) return {};
    Fields turns = turns_of(list);
    if (turns.empty()) return {};
    const bool asks_more = prompt && is_text(record_[prompt]) && !is_said(turns, text_of(record_.all(), prompt));
    if (asks_more && record_.find(chosen_names) && is_answer(turns.back())) {
      append(turns, as_turns(prompt, "user"));
    } else if (is_answer(turns.back())) {
      own_answer = take_last_answer(turns);
    }
    return turns;
  }

  void read_pair() {
    const Fields rejected = pair_answer(required("rejected", rejected_names));
    Fields chosen;
    const Fields turns = take_prompt_turns(chosen);
    if (chosen.is_null() || record_.find(chosen_names)) {
      const char* answer = record_.find(chosen_names) ? nullptr : record_.find(answer_names);
      chosen = pair_answer(answer ? answer : required("chosen", chosen_names));
    }
    bool needs_prompt = false;
    for (auto [name, answer] : {std::pair("chosen", chosen), std::pair("rejected", rejected)}) {
      const bool holds_prompt =
          answer.is_array() && !answer.empty() && !is_answer(answer[0], fmt::format("{}[0].", name));
      needs_prompt = needs_prompt || !holds_prompt;
      // An answer that starts with a question has the whole prompt, unless the prompt's turns are other ones.
      if (holds_prompt && !turns.empty() && !is_among(answer, content_in(turns.back()))) {
        answer.insert(answer.begin(), turns.begin(), turns.end());
      }
      put(name, std::move(answer));
    }
    if (!turns.is_null()) return put("prompt", turns);
    if (!needs_prompt) return;
    if (!record_.find(prompt_names) && record_["prompt"].is_null()) {
      refuse(
          R"(its answers have no prompt. Fill it in, or name the field that holds it with data.columns.prompt = "NAME")");
    }
    read_instruction(required("prompt", prompt_names));
  }

  /// What any record that may become a chat can have.
  void read_setting() {
    put("system", record_.take_synonyms(system_names));
    put("tools", record_.take_synonyms(tool_list_names));
    if (const auto only_last = as_flag(record_["only_last"])) put("only_last", *only_last);
    if (standard_.contains("only_last")) record_.take("only_last");
    if (is_filled(record_["only_last"])) record_.refuse_field("only_last", "is no flag", "Make it true or false");
    if (is_filled(record_["history"])) {
      const Fields history = unpacked(record_.all(), "history");
      const bool has_turns = history.is_array() && !history.empty() && history[0].is_object();
      put("history", has_turns ? turns_of("history") : record_.take("history"));
    }
    read_template_arguments();
  }

  void read_template_arguments() {
    Fields arguments = unpacked(record_.all(), "chat_template_kwargs");
    if (!arguments.is_null() && !arguments.is_object()) {
      record_.refuse_field("chat_template_kwargs", "is no object", "Make it one");
    }
    record_.take("chat_template_kwargs");
    if (const auto thinks = as_flag(record_["enable_thinking"])) {
      arguments.emplace("enable_thinking", *thinks);
      record_.take("enable_thinking");
    }
    if (is_filled(record_["reasoning_effort"])) arguments.emplace("reasoning_effort", record_.take("reasoning_effort"));
    for (const auto& [name, value] : arguments.items()) {
      unused_.left_to_template.push_back("chat_template_kwargs." + name);
    }
    put("chat_template_kwargs", std::move(arguments));
  }

  FieldSet record_;
  const DataSource& source_;
  UnusedFields& unused_;
  Fields standard_ = Fields::object();
};

}  // namespace

StandardRecord standardize(Fields record, const DataSource& source, UnusedFields& unused) {
  StandardRecord standard = Standardizer(std::move(record), source, unused).run();
  if (standard.form == RecordForm::alpaca && standard.fields.contains("prompt")) standard.form = RecordForm::completion;
  return standard;
}

}  // namespace pptrain
