#include "../../src/data/record_forms.hpp"
#include "../../src/data/record_reader.hpp"
#include "memory_files.hpp"
#include "pptrain/text/unicode.hpp"
#include "refusals.hpp"
#include "targets.hpp"

namespace pptrain::testing {
namespace {

constexpr int record_vocabulary = 100;

void check_chat(const ChatContent& chat) {
  const Fields parsed = Fields::parse(chat.json);
  size_t answers = 0;
  for (const Fields& message : parsed.at("messages")) {
    expect(value_of(message, "content").is_string() || message.contains("tool_calls"),
           "each turn to have text or calls");
    answers += message.at("role") == "assistant" ? 1 : 0;
    if (!message.contains("tool_calls")) continue;
    expect(message.at("tool_calls").at(0).at("function").at("name").is_string(), "each call to have a name");
  }
  expect(answers == chat.answers.size(), "a choice for each assistant turn");
}

void check_body(const Content::Body& body) {
  if (const auto* example = std::get_if<Example>(&body)) {
    expect(example->tokens.size() == example->labels.size(), "a label for each token");
    for (const int32_t id : example->tokens) expect(id >= 0 && id < record_vocabulary, "ids that the model has");
  } else if (const auto* plain = std::get_if<PlainContent>(&body)) {
    expect(plain->prompt_bytes <= plain->text.size(), "the prompt to lie within the text");
    expect(is_utf8(plain->text), "text to be UTF-8");
  } else {
    check_chat(std::get<ChatContent>(body));
  }
}

void check_content(const Content& content) {
  check_body(content.body);
  if (content.rejected) check_body(*content.rejected);
}

/// The input's first line has a letter for each option, and then perhaps = and a format string.
DataSource source_from(std::string_view options) {
  const size_t equals = options.find('=');
  const auto has = [&](char letter) { return options.find(letter) < equals; };
  DataSource source;
  source.file_type = has('t') ? FileType::text : FileType::json;
  source.merge_system = has('m');
  source.train_on = has('l') ? TrainOn::last : TrainOn::assistant;
  source.legacy = has('o');
  source.reasoning = has('i') ? Reasoning::inline_block : Reasoning::field;
  source.as_chat = has('c');
  if (equals != std::string_view::npos) source.formats["text"] = as_valid_utf8(options.substr(equals + 1));
  return source;
}

bool check_records(std::string_view input) {
  const size_t start = input.find('\n') + 1;
  const DataSource source = source_from(input.substr(0, start));
  const MemoryFile file(input.substr(start));
  const TemplateMarks marks{"<u>", "</u><a>", "</a>"};
  const FormContext context{source, record_vocabulary, {}, [&]() -> const TemplateMarks& { return marks; }};
  PythonPool pythons;
  bool all_good = true;
  return is_accepted([&] {
           const auto reader = open_records(file.path(), source, pythons);
           for (size_t count = 1; const auto record = reader->next(); ++count) {
             expect(count <= input.size(), "each record to use up input");
             if (record->kind == Record::Kind::text) check_body(PlainContent{record->body});
             if (record->kind != Record::Kind::json) continue;
             all_good &= is_accepted([&] { check_content(read_content(record->body, context)); });
           }
         }) &&
         all_good;
}

std::vector<std::string> record_seeds() {
  const std::string openai =
      R"({"messages":[{"role":"system","content":[{"type":"text","text":"s"}]},{"role":"user","text":"é"},)"
      R"({"role":"assistant","weight":0,"tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"x\":1}"}}]},)"
      R"({"role":"tool","content":[{"a":1}]}],"tools":[{"type":"function","function":{"name":"f"}}],"only_last":true})";
  const std::string sharegpt =
      R"({"conversations":[{"from":"human","value":"a"},{"from":"function_call","value":"{\"name\":\"f\"}"},)"
      R"({"from":"observation","value":"r"}],"system":"s","tools":"[{\"name\":\"f\"}]"})";
  const std::string exchanges =
      R"({"instruction":"i","input":"","output":1,"history":[["a","b"]]},{"prompt":"p","completion":"c"})";
  const std::string turns =
      R"({"prompt":[{"role":"user","content":"a"}],"completion":[{"role":"assistant","content":"b"}]})";
  const std::string plain_pair = R"({"instruction":"i","input":"n","chosen":"a","rejected":"b"})";
  const std::string chat_pairs =
      R"({"conversations":[{"from":"human","value":"q"}],"chosen":{"from":"gpt","value":"a"},"rejected":"b"})"
      R"({"prompt":"q","chosen":[{"role":"user","content":"q"},{"role":"assistant","content":"a"}],)"
      R"("rejected":[{"role":"assistant","content":"b"}]})";
  const std::string swift =
      R"({"Messages":[{"role":"user","content":"a"},{"role":"assistant","content":"b</a>","thinking":"t","loss":1},)"
      R"({"role":"tool_call","content":"{\"name\":\"f\",\"arguments\":[123456789012345678901]}"}],)"
      R"("history":[["h","i"]],"rejected_response":"r","label":true,"chat_template_kwargs":{"x":1}})";
  const std::string templated = R"({"query":"<u>q</u><a>","response":"<think>t</think>r","weight":"1"})";
  const std::string ids = R"("input_ids":[1,2],"labels":"[-100,2]","attention_mask":[1,0],"loss_mask":[0,1])";
  return {"m\n" + openai + "\r\n\n" + sharegpt,
          "l\n\xef\xbb\xbf[\n" + sharegpt + ",\n" + openai + "\n]\n",
          "c\n" + exchanges,
          "\n" + plain_pair + chat_pairs,
          "c\n" + plain_pair,
          "o\n" + openai,
          "i\n" + swift,
          "c\n" + templated,
          "\n" + turns,
          "\n{\n" + ids + R"(}{"instruction":"i","output":"o"})",
          std::string("={{{a}}} {b.0}\n") + R"({"a":"\ud83d\ude00","b":[null]})",
          "t\nplain\r\ntext é"};
}

}  // namespace

Target records_target() { return {"records", check_records, record_seeds}; }

}  // namespace pptrain::testing
