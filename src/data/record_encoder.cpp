#include "record_encoder.hpp"

#include "pptrain/core/numbers.hpp"
#include "pptrain/formats/json.hpp"

namespace pptrain {
namespace {

constexpr std::string_view record_forms =
    R"(A record is an object with "messages", "text" or "input_ids", on one line)";

Json parse_record(std::string_view json) {
  try {
    Json record = parse_json(json);
    if (!record.is_object()) refuse("it is a JSON {}. {}", record.type_name(), record_forms);
    return record;
  } catch (const Json::exception& error) {
    if (json.starts_with('[')) refuse("it starts a JSON array. Put each record on a line, as `jq -c '.[]'` does");
    // The parser saw one line, so its line number says nothing.
    std::string reason = reason_of(error);
    if (const size_t column = reason.find("column"); column != std::string::npos) reason.erase(0, column);
    refuse("it is not JSON in UTF-8 ({}). {}", reason, record_forms);
  }
}

std::vector<int32_t> read_ids(const Json& record, const char* name, int vocabulary, bool may_be_ignored) {
  const Json& list = record.at(name);
  if (!list.is_array()) refuse("{} is a {}, but must be a list of token ids", name, list.type_name());
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const Json& item : list) {
    const double id = item.is_number() ? item.get<double>() : -1;
    if (id != std::floor(id) || ((id < 0 || id >= vocabulary) && !(may_be_ignored && id == ignored_label))) {
      refuse("{}[{}] is {:.40}, but the model's ids run from 0 to {}{}. Tokenize with this model's tokenizer", name,
             ids.size(), item.dump(-1, ' ', true), vocabulary - 1, may_be_ignored ? ", with -100 for no target" : "");
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

void check_length(std::string_view name, size_t length, const Example& example) {
  if (length != example.tokens.size()) {
    refuse("{} has {} entries and input_ids has {}. Give one for each token", name, length, example.tokens.size());
  }
}

/// Takes out the tokens that attention_mask calls padding; the model would otherwise attend to them.
Example without_padding(const Example& padded, const std::vector<int32_t>& mask) {
  check_length("attention_mask", mask.size(), padded);
  Example example;
  for (size_t i = 0; i < mask.size(); ++i) {
    if (mask[i] == 0) continue;
    example.tokens.push_back(padded.tokens[i]);
    example.labels.push_back(padded.labels[i]);
  }
  return example;
}

Example read_tokenized(const Json& record, int vocabulary) {
  Example example{read_ids(record, "input_ids", vocabulary, false), {}};
  example.labels = field(record, "labels").is_null() ? example.tokens : read_ids(record, "labels", vocabulary, true);
  check_length("labels", example.labels.size(), example);
  const Json& mask = field(record, "attention_mask");
  if (mask.is_null()) return example;
  if (!mask.is_array() ||
      !std::all_of(mask.begin(), mask.end(), [](const Json& bit) { return bit.is_number_unsigned() && bit <= 1; })) {
    refuse("attention_mask must be a list of 0 and 1. Give each example a record of its own");
  }
  return without_padding(example, mask);
}

const std::string& text_in(const Json& object, const char* name, std::string_view prefix = "") {
  const Json& value = field(object, name);
  if (!value.is_string()) {
    refuse("{}{} must be a string, but is {}", prefix, name, value.is_null() ? "missing" : value.type_name());
  }
  return value.get_ref<const std::string&>();
}

/// Fields that change what a chat means, and so must not be passed over.
void refuse_unsupported(const Json& object, std::string_view prefix, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (!field(object, name).empty()) {
      refuse("{}{} is not supported. Tokenize such chats yourself, and give input_ids and labels", prefix, name);
    }
  }
}

/// Without null fields, which templates would take as present.
Json checked_messages(const Json& record) {
  refuse_unsupported(record, "", {"tools", "available_tools", "functions", "system", "system_prompt", "only_last"});
  const Json& messages = record.at("messages");
  if (!messages.is_array() || messages.empty()) refuse("messages must be a list of turns, each with role and content");
  Json checked = Json::array();
  for (const Json& message : messages) {
    const std::string prefix = fmt::format("messages[{}].", checked.size());
    refuse_unsupported(message, prefix, {"tool_calls", "function_call"});
    if (field(message, "weight") != 1) refuse_unsupported(message, prefix, {"weight"});
    const std::string& role = text_in(message, "role", prefix);
    if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
      refuse(R"({}role is "{:.40}". Use "system", "user", "assistant" or "tool")", prefix, role);
    }
    text_in(message, "content", prefix);
    Json& turn = checked.emplace_back();
    for (const auto& [name, value] : message.items()) {
      if (value.is_string()) turn[name] = value;
    }
  }
  return {{"messages", checked}};
}

}  // namespace

Example RecordEncoder::encode_chat(std::string_view json) {
  if (!renderer_) renderer_ = std::make_unique<ChatRenderer>(*tokenizer_.get());
  const RenderedChat chat = renderer_->render(json);
  const Encoding encoding = tokenizer_.get()->encode(chat.text, chat.trained);
  Example example{encoding.ids, encoding.ids};
  for (size_t i = 0; i < encoding.ids.size(); ++i) {
    if (!encoding.marked[i]) example.labels[i] = ignored_label;
  }
  return example;
}

Example RecordEncoder::encode(std::string_view json) {
  const Json record = parse_record(json);
  if (!field(record, "input_ids").is_null()) return read_tokenized(record, vocabulary_);
  Example example;
  if (!field(record, "messages").is_null()) {
    example = encode_chat(checked_messages(record).dump());
  } else if (!field(record, "text").is_null()) {
    const std::string& text = text_in(record, "text");
    example.tokens = example.labels = tokenizer_.get()->encode_document(text);
  } else {
    refuse("it has no field that pptrain knows. {}", record_forms);
  }
  for (const int32_t token : example.tokens) {
    if (token < 0 || token >= vocabulary_) {
      refuse("the tokenizer gives the id {}, but the model has {} tokens. Check that they belong together", token,
             vocabulary_);
    }
  }
  return example;
}

}  // namespace pptrain
