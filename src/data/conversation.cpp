#include "conversation.hpp"

#include "pptrain/base/error.hpp"
#include "reasoning.hpp"
#include "turns.hpp"

namespace pptrain {
namespace {

std::string joined_parts(const Fields& parts, const std::string& name) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Fields& type = value_of(parts[i], "type");
    if (!type.is_null() && type != "text" && type != "input_text" && type != "output_text") {
      refuse("{}[{}] has the type {:.40}, but only text can be trained. Take such parts out", name, i, type.dump());
    }
    text += parts[i].is_string() ? parts[i].get<std::string>()
                                 : string_of(parts[i], "text", fmt::format("{}[{}].", name, i));
  }
  return text;
}

std::string content_of(const Fields& turn, const std::string& prefix, bool is_result, bool legacy) {
  const char* name = content_name(turn);
  const Fields& content = value_of(turn, name);
  const bool has_parts =
      content.is_array() &&
      (!is_result || (!content.empty() && has_any(content[0], {"type"}) && has_any(content[0], {"text"})));
  if (has_parts) return joined_parts(content, prefix + name);
  if (!is_result || !content.is_structured()) return text_of(turn, name, prefix);
  Fields result = content;
  if (legacy) round_long_integers(result);
  return json_text(result);
}

bool flag_of(const Fields& object, const char* name, std::string_view prefix, bool fallback) {
  const Fields value = unpacked(object, name, prefix);
  if (value.is_null()) return fallback;
  if (value.is_boolean()) return value;
  if (value != 0 && value != 1) refuse("{}{} is {:.40}, but must be 0 or 1", prefix, name, value.dump());
  return value == 1;
}

/// Data sets give a tool or a call bare, or inside {"type": "function", "function": ...}. Templates expect the second.
Fields wrapped_function(Fields item, const std::string& name) {
  if (!item.is_object()) refuse("{} must be an object with a name, but is {}", name, item.type_name());
  if (!value_of(item, "function").is_object()) {
    string_of(item, "name", name + ".");
    if (value_of(item, "type") == "function") item.erase("type");
    return {{"type", "function"}, {"function", std::move(item)}};
  }
  string_of(item.at("function"), "name", name + ".function.");
  return item;
}

Fields tools_of(const Fields& record) {
  const char* name = first_present(record, {"tools", "available_tools", "functions"});
  Fields tools = unpacked(record, name);
  if (tools.empty()) return {};  // some templates announce even an empty list
  if (!tools.is_array()) refuse("{} must be a list of functions, but is {}", name, tools.type_name());
  for (size_t i = 0; i < tools.size(); ++i) {
    tools[i] = wrapped_function(std::move(tools[i]), fmt::format("{}[{}]", name, i));
  }
  return tools;
}

/// Further strings, such as a name or the reasoning, go to the template. Nulls do not: it would take them as present.
void copy_other_strings(const Fields& turn, Fields& message) {
  constexpr std::array<std::string_view, 7> known{"role",   "from",       "content",      "value",
                                                  "weight", "tool_calls", "function_call"};
  for (const auto& [name, value] : turn.items()) {
    if (value.is_string() && std::ranges::count(known, name) == 0 && name != content_name(turn)) message[name] = value;
  }
}

}  // namespace

Conversation::Conversation(const Fields& record, const DataSource& source)
    : source_(source),
      reasoning_(optional_text_of(record, "reasoning_content")),
      tools_(tools_of(record)),
      arguments_(value_of(record, "chat_template_kwargs")),
      only_last_(flag_of(record, "only_last", "", false) || source.train_on == TrainOn::last) {
  const char* system = first_present(record, {"system", "system_prompt"});
  if (!value_of(record, system).empty()) system_prompt_ = text_of(record, system);
  add_history(record);
}

void Conversation::add_history(const Fields& record) {
  const Fields history = unpacked(record, "history");
  if (history.is_array() && !history.empty() && history[0].is_object() && !source_.legacy) {
    add_turns(record, "history");
  } else {
    for (const Fields& pair : history) {
      if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
        refuse(
            R"(history must be a list of turns, or of pairs of a question and its answer. To train without it, set data.ignore_fields = ["history"])");
      }
      add_exchange(pair[0], pair[1]);
    }
  }
  history_turns_ = messages_.size();
}

void Conversation::add_turns(const Fields& record, const char* name, bool may_train) {
  const bool packed = value_of(record, name).is_string();
  const Fields parsed = packed ? unpacked(record, name) : Fields();
  const Fields& turns = packed ? parsed : value_of(record, name);
  if (!turns.is_array() || turns.empty()) refuse("{} must be a list of turns, each with role and content", name);
  for (size_t i = 0; i < turns.size(); ++i) add_turn(turns[i], fmt::format("{}[{}].", name, i), may_train);
}

void Conversation::add_exchange(std::string question, std::string answer) {
  messages_.push_back(chat_message("user", std::move(question)));
  messages_.push_back(chat_message("assistant", std::move(answer)));
  answers_.push_back(true);
}

void Conversation::add_turn(const Fields& turn, const std::string& prefix, bool may_train) {
  const std::string_view written_role = role_of(turn, prefix);
  const bool only_calls = written_role == calling_role;
  const std::string_view role = only_calls ? "assistant" : written_role;
  const char* calls_name = only_calls ? content_name(turn) : first_present(turn, {"tool_calls", "function_call"});
  const Fields calls = unpacked(turn, calls_name, prefix);
  if (only_calls && calls.empty()) refuse("{}{} must be the JSON of a tool call", prefix, calls_name);
  if (!calls.empty() && role != "assistant") refuse("{}{} belongs in an assistant turn", prefix, calls_name);

  Fields message = chat_message(role, "");
  copy_other_strings(turn, message);
  if (calls.empty() || (!only_calls && has_any(turn, {content_name(turn)}))) {
    message["content"] = content_of(turn, prefix, role == "tool", source_.legacy);
  }
  if (!calls.empty() && !source_.legacy && (only_calls || !has_any(turn, {content_name(turn)}))) {
    message["content"] = nullptr;
    if (!only_calls && !turn.contains(content_name(turn))) message.erase("content");
  }
  if (only_calls && !source_.legacy && !messages_.empty() && messages_.back().at("role") == "assistant") {
    return join_calls(turn, prefix, may_train, message);
  }
  if (!calls.empty()) {
    open_calls_.clear();
    add_calls(calls, prefix + calls_name, message);
  }
  if (role == "tool") link_result(message);
  if (role == "assistant") answers_.push_back(flag_of(turn, "weight", prefix, true) && may_train);
  const bool opens = role == "system" && messages_.size() == history_turns_;
  messages_.insert(opens ? messages_.begin() : messages_.end(), std::move(message));
}

// A model says its text and makes all its calls in one turn, before it gets any result.
void Conversation::join_calls(const Fields& turn, const std::string& prefix, bool may_train, const Fields& message) {
  Fields& joined = messages_.back();
  const bool has_calls = joined.contains("tool_calls");
  // Among calls, ms-swift takes the flag of the first for all.
  const bool trained = flag_of(turn, "weight", prefix, has_calls ? answers_.back() : true) && may_train;
  if (trained != answers_.back()) {
    refuse("{}{} makes one turn with the one before it, but only one of them is to be trained. Mark them alike", prefix,
           content_name(turn));
  }
  if (!has_calls) open_calls_.clear();
  for (const auto& [name, value] : message.items()) joined.emplace(name, Fields(value));
  add_calls(unpacked(turn, content_name(turn), prefix), prefix + content_name(turn), joined);
}

void Conversation::add_calls(const Fields& calls, const std::string& name, Fields& message) {
  Fields list = calls.is_array() ? calls : Fields::array({calls});
  for (size_t i = 0; i < list.size(); ++i) {
    const std::string place = calls.is_array() ? fmt::format("{}[{}]", name, i) : name;
    Fields call = wrapped_function(std::move(list[i]), place);
    Fields& function = call.at("function");
    const char* given = first_present(function, {"arguments", "parameters"});
    Fields arguments = unpacked(function, given, place + ".");  // templates would quote a string once more
    if (std::string_view(given) != "arguments") function.erase(given);
    function["arguments"] = arguments.is_null() ? Fields::object() : std::move(arguments);
    // Mistral's templates insist on an id of nine letters or digits.
    if (value_of(call, "id").is_null()) call["id"] = fmt::format("call{:05}", ++calls_);
    open_calls_.push_back(call.at("id"));
    message["tool_calls"].push_back(std::move(call));
  }
}

void Conversation::link_result(Fields& message) {
  if (open_calls_.empty()) return;
  if (!message.contains("tool_call_id")) message["tool_call_id"] = open_calls_.front();
  open_calls_.pop_front();
}

void Conversation::add_system_prompt() {
  if (system_prompt_.empty()) return;
  if (messages_.front().at("role") != "system") {
    messages_.insert(messages_.begin(), chat_message("system", system_prompt_));
  } else if (messages_.front().at("content") != system_prompt_) {
    refuse("it has a system prompt both as a field and as its first turn. Keep one");
  }
}

void Conversation::merge_system_turn() {
  if (messages_.front().at("role") != "system") return;
  const std::string prompt = messages_.front().at("content");
  messages_.erase(0);
  if (prompt.empty()) return;
  if (messages_.empty() || messages_.front().at("role") != "user") {
    messages_.insert(messages_.begin(), chat_message("user", prompt));
  } else {
    messages_.front().at("content").get_ref<std::string&>().insert(0, prompt + "\n\n");
  }
}

void Conversation::remove_template_marks(const TemplateMarks& marks) {
  for (Fields& message : messages_) {
    if (!value_of(message, "content").is_string()) continue;
    auto& text = message.at("content").get_ref<std::string&>();
    if (message.at("role") == "assistant") text.resize(marks.bare(text).size());
    if (message.at("role") != "user" || (!marks.wrote(text) && !looks_templated(text))) continue;
    refuse(
        "its prompt has been through a chat template already, and would become a chat inside a chat. Give its turns "
        "as messages, or train a prompt and its answer as they are with data.as_chat = false");
  }
}

std::string Conversation::place_reasoning() {
  const auto is_assistant = [](const Fields& message) { return message.at("role") == "assistant"; };
  const auto last = std::find_if(messages_.rbegin(), messages_.rend(), is_assistant);
  if (last == messages_.rend()) return "";
  if (!reasoning_.empty() && optional_text_of(*last, "content").find(trimmed(reasoning_)) == std::string::npos) {
    last->emplace("reasoning_content", reasoning_);
  }
  std::string reasoning;
  for (Fields& message : messages_) {
    if (!is_assistant(message)) continue;
    const std::string text = optional_text_of(message, "content");
    const ReasonedText parts = part_reasoning(text);
    const std::string field(trimmed(optional_text_of(message, "reasoning_content")));
    reasoning = field.empty() ? parts.reasoning : field;
    if (reasoning.empty()) continue;
    if (source_.reasoning == Reasoning::field) {
      has_reasoning_field_ = has_reasoning_field_ || !field.empty();
      continue;
    }
    message.erase("reasoning_content");
    if (source_.reasoning == Reasoning::drop) {
      reasoning.clear();
      if (!parts.reasoning.empty()) message["content"] = parts.answer;
    } else if (reasoning != parts.reasoning) {
      message["content"] = with_reasoning(reasoning, text);
    }
  }
  return answers_.back() ? reasoning : "";
}

ChatContent Conversation::finish(const std::function<const TemplateMarks&()>& marks) {
  add_system_prompt();
  if (!source_.legacy) remove_template_marks(marks());
  if (source_.merge_system) merge_system_turn();
  if (only_last_ && !answers_.empty()) std::fill(answers_.begin(), answers_.end() - 1, false);
  std::string reasoning = source_.legacy ? "" : place_reasoning();
  Fields request;
  request["messages"] = std::move(messages_);
  request["tools"] = std::move(tools_);
  if (!arguments_.empty()) request["arguments"] = std::move(arguments_);
  if (has_reasoning_field_) request["has_reasoning"] = true;
  if (source_.legacy) {
    round_long_integers(request);
    request["legacy"] = true;
  }
  return {json_text(request), std::move(answers_), source_.train_on == TrainOn::all, std::move(reasoning)};
}

}  // namespace pptrain
