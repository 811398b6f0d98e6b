#include "conversation.hpp"

#include <boost/algorithm/string/case_conv.hpp>

#include "pptrain/core/error.hpp"
#include "pptrain/text/chat.hpp"

namespace pptrain {
namespace {

/// ShareGPT's turn whose text is the JSON of tool calls.
constexpr std::string_view calling_role = "function_call";

std::string_view role_of(const Fields& turn, const std::string& prefix) {
  static const std::map<std::string, std::string_view> roles{{"system", "system"},
                                                             {"developer", "system"},
                                                             {"user", "user"},
                                                             {"human", "user"},
                                                             {"assistant", "assistant"},
                                                             {"gpt", "assistant"},
                                                             {"chatgpt", "assistant"},
                                                             {"model", "assistant"},
                                                             {"bot", "assistant"},
                                                             {"bing", "assistant"},
                                                             {"bard", "assistant"},
                                                             {"function_call", calling_role},
                                                             {"tool_call", calling_role},
                                                             {"tool", "tool"},
                                                             {"observation", "tool"},
                                                             {"function", "tool"},
                                                             {"function_response", "tool"},
                                                             {"tool_response", "tool"},
                                                             {"ipython", "tool"}};
  const char* name = first_present(turn, {"role", "from"});
  const auto found = roles.find(boost::to_lower_copy(string_of(turn, name, prefix)));
  if (found == roles.end()) {
    refuse(R"({}{} is "{:.40}". Use "system", "user", "assistant" or "tool")", prefix, name, string_of(turn, name));
  }
  return found->second;
}

const char* content_name(const Fields& turn) {
  return turn.contains("from") ? first_present(turn, {"value", "content", "text"})
                               : first_present(turn, {"content", "text", "value"});
}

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

std::string content_of(const Fields& turn, const std::string& prefix, bool is_result) {
  const char* name = content_name(turn);
  const Fields& content = value_of(turn, name);
  const bool has_parts =
      content.is_array() &&
      (!is_result || (!content.empty() && has_any(content[0], {"type"}) && has_any(content[0], {"text"})));
  if (has_parts) return joined_parts(content, prefix + name);
  return is_result && content.is_structured() ? content.dump() : text_of(turn, name, prefix);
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

bool is_answer(const Fields& turn, const std::string& prefix) {
  const std::string_view role = role_of(turn, prefix);
  return role == "assistant" || role == calling_role;
}

Conversation::Conversation(const Fields& record, const DataSource& source)
    : source_(source),
      tools_(tools_of(record)),
      only_last_(flag_of(record, "only_last", "", false) || source.train_on == TrainOn::last) {
  const char* system = first_present(record, {"system", "system_prompt"});
  if (!value_of(record, system).empty()) system_prompt_ = text_of(record, system);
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
    message["content"] = content_of(turn, prefix, role == "tool");
  }
  if (!calls.empty()) add_calls(calls, prefix + calls_name, message);
  if (role == "tool") link_result(message);
  if (role == "assistant") answers_.push_back(flag_of(turn, "weight", prefix, true) && may_train);
  messages_.push_back(std::move(message));
}

void Conversation::add_calls(const Fields& calls, const std::string& name, Fields& message) {
  Fields list = calls.is_array() ? calls : Fields::array({calls});
  open_calls_.clear();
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
    list[i] = std::move(call);
  }
  std::ranges::reverse(open_calls_);
  message["tool_calls"] = std::move(list);
}

void Conversation::link_result(Fields& message) {
  if (open_calls_.empty()) return;
  if (!message.contains("tool_call_id")) message["tool_call_id"] = open_calls_.back();
  open_calls_.pop_back();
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

ChatContent Conversation::finish() {
  add_system_prompt();
  if (source_.merge_system) merge_system_turn();
  if (only_last_ && !answers_.empty()) std::fill(answers_.begin(), answers_.end() - 1, false);
  return {chat_request(messages_, tools_), std::move(answers_), source_.train_on == TrainOn::all};
}

}  // namespace pptrain
