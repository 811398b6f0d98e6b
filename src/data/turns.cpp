#include "turns.hpp"

#include <boost/algorithm/string/case_conv.hpp>

#include "pptrain/base/error.hpp"
#include "pptrain/text/chat.hpp"

namespace pptrain {
namespace {

class TurnReader {
 public:
  TurnReader(Fields turn, std::string prefix, const DataSource& source, UnusedFields& unused)
      : turn_(std::move(turn), prefix, unused),
        prefix_(std::move(prefix)),
        source_(source),
        unused_(unused),
        answers_(is_answer(turn_.all(), prefix_)),
        role_(answers_ ? "assistant" : role_of(turn_.all())) {
    turn_.ignore(source, role_);
  }

  Fields read() {
    Fields standard;
    const char* content = content_name(turn_.all());
    for (const char* name : {first_present(turn_.all(), {"role", "from"}), content,
                             first_present(turn_.all(), {"tool_calls", "function_call"}), "tool_call_id"}) {
      if (turn_.all().contains(name)) standard[name] = turn_.take(name);
    }
    std::string reasoning;
    if (role_ != "tool" && value_of(standard, content).is_array()) {
      standard[content] = text_parts(std::move(standard[content]), prefix_ + content, reasoning);
    }
    if (const Fields own = answers_ ? take_reasoning(turn_, source_) : Fields(); !own.is_null()) {
      reasoning = own.get<std::string>();
    }
    if (!reasoning.empty()) standard["reasoning_content"] = reasoning;
    if (const std::optional<bool> trained = take_flag()) standard["weight"] = *trained;
    check_own_fields();
    standard.update(turn_.check_rest());
    return standard;
  }

 private:
  std::optional<bool> take_flag() {
    const auto [trained, name] = turn_.take_training_flag();
    if (!name) return std::nullopt;
    if (answers_) return trained;
    if (trained == (source_.train_on == TrainOn::all)) return std::nullopt;
    turn_.refuse_field(
        name, fmt::format("asks {}to train a {} turn, and those are trained all or none", trained ? "" : "not ", role_),
        fmt::format(R"(Set data.train_on = "{}")", trained ? "all" : "assistant"));
  }

  void check_own_fields() const {
    if (answers_ && as_flag(turn_["eot"]) == false) {
      turn_.refuse_field("eot", "leaves the turn open, but the template ends it", "Join it with the next");
    }
    if (const char* tools = turn_.find(tool_list_names); tools && !turn_[tools].is_string()) {
      turn_.refuse_field(tools, "is not read in a turn", "Make it a field of the record");
    }
  }

  Fields text_parts(Fields parts, const std::string& name, std::string& reasoning) {
    Fields kept = Fields::array();
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i].is_object()) {
        kept.push_back(std::move(parts[i]));
        continue;
      }
      FieldSet part(std::move(parts[i]), fmt::format("{}[{}].", name, i), unused_);
      part.ignore(source_, role_);
      const Fields type = part.take("type");
      const bool thinks = answers_ && (type == "thinking" || type == "reasoning");
      const char* text = first_present(part.all(), {"text", "content", "value", "thinking", "reasoning"});
      if (thinks) {
        reasoning += part.take_text(text);
      } else {
        kept.push_back({{"type", type}, {"text", part.take(text)}});
      }
      if (const auto [trained, flag] = part.take_training_flag(); flag && trained != answers_) {
        part.refuse_field(flag, "marks a part of a turn, but a turn is trained whole or not at all",
                          "Give the record as input_ids and labels");
      }
      if (type.is_null() || type == "text") part.check_rest();
    }
    return kept;
  }

  FieldSet turn_;
  std::string prefix_;
  const DataSource& source_;
  UnusedFields& unused_;
  bool answers_;
  std::string_view role_;
};

/// Nearly every turn is, so it pays to ask.
bool is_bare(const Fields& turn) {
  return turn.size() == 2 && ((turn.contains("role") && value_of(turn, "content").is_string()) ||
                              (turn.contains("from") && value_of(turn, "value").is_string()));
}

}  // namespace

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

bool is_answer(const Fields& turn, const std::string& prefix) {
  const std::string_view role = role_of(turn, prefix);
  return role == "assistant" || role == calling_role;
}

bool holds_turns(const Fields& value) {
  if (!value.is_string()) return value.is_structured() && !value.empty();
  std::string start(trimmed(value.get_ref<const std::string&>()).substr(0, 40));
  if (!start.starts_with('[') && !start.starts_with('{')) return false;
  std::erase_if(start, [](char letter) { return letter == ' ' || letter == '\n'; });
  if (!start.starts_with("[{") && !start.starts_with('{')) return false;
  std::ranges::replace(start, '\'', '"');  // as pandas writes a list into a cell
  const auto has_key = [&](const char* key) {
    return std::ranges::any_of(std::string_view("'\""), [&](char quote) {
      return value.get_ref<const std::string&>().find(fmt::format("{0}{1}{0}:", quote, key)) != std::string::npos;
    });
  };
  const std::string_view first_key = std::string_view(start).substr(start.find('{') + 1);
  const auto opens_with = [&](const char* key) { return first_key.starts_with(fmt::format("\"{}\"", key)); };
  return std::ranges::any_of(std::array{"role", "content", "from", "value"}, opens_with) &&
         ((has_key("role") && has_key("content")) || (has_key("from") && has_key("value")));
}

Fields take_turns(FieldSet& record, const char* name, const DataSource& source, UnusedFields& unused) {
  Fields turns = record[name].is_string() ? unpacked(record.all(), name) : record.take(name);
  record.take(name);
  if (turns.is_object()) turns = Fields::array({std::move(turns)});
  if (!turns.is_array()) refuse("{} must be a list of turns, each with role and content", name);
  for (size_t i = 0; i < turns.size(); ++i) {
    if (is_bare(turns[i])) continue;
    const std::string prefix = fmt::format("{}[{}].", name, i);
    if (!turns[i].is_object()) refuse("{}[{}] must be a turn, with role and content", name, i);
    turns[i] = TurnReader(std::move(turns[i]), prefix, source, unused).read();
  }
  return turns;
}

Fields take_reasoning(FieldSet& fields, const DataSource& source) {
  if (!fields.find(reasoning_names)) return {};
  for (const char* name : reasoning_names) {
    if (fields[name].is_null()) continue;
    if (source.reasoning == Reasoning::drop || as_flag(fields[name])) {  // "on" names a mode
      fields.pass_over(name);
    } else if (is_filled(fields[name]) && !fields[name].is_string()) {
      fields.refuse_field(name, "holds reasoning, but not as a string", "Make it one");
    }
  }
  return fields.take_synonyms(reasoning_names);
}

}  // namespace pptrain
