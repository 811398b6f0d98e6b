#include <algorithm>

#include "memory_files.hpp"
#include "pptrain/text/tokenizer.hpp"
#include "pptrain/text/unicode.hpp"
#include "refusals.hpp"
#include "targets.hpp"

namespace pptrain::testing {
namespace {

std::string_view take_part(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find('\f'));
  input.remove_prefix(std::min(input.size(), part.size() + 1));
  return part;
}

/// The input is tokenizer.json, tokenizer_config.json and a text, with a form feed between them.
bool check_tokenizer(std::string_view input) {
  const std::string_view file = take_part(input);
  const std::string_view settings = take_part(input);
  MemoryModel model{{"tokenizer.json", file}, {"tokenizer_config.json", settings}, {"config.json", settings}};
  return is_accepted([&] {
    const Tokenizer tokenizer(model);
    const std::string text = as_valid_utf8(input);
    const Encoding first = tokenizer.encode(text);
    const ByteRange everything{0, text.size()};
    const Encoding second = tokenizer.encode(text, {&everything, 1});
    expect(first.ids == second.ids, "remembered words and marks to change no id");
    expect(first.marked == std::vector(first.ids.size(), false), "no token to be marked");
    expect(second.marked == std::vector(first.ids.size(), true), "every token to be marked");
    expect(std::ranges::all_of(first.ids, [](int32_t id) { return id >= 0; }), "no negative id");
    expect(is_utf8(tokenizer.decode(tokenizer.encode_document(text).ids)), "decoded text to be UTF-8");
    expect(printable(input).find('\033') == std::string::npos, "printable text to have no escape");
  });
}

std::vector<std::string> tokenizer_seeds() {
  const std::string added = R"("added_tokens":[{"id":0,"content":"<e>","rstrip":true},)"
                            R"({"id":20,"content":"b a","lstrip":true,"normalized":true}],)";
  const std::string bytes =
      "{" + added +
      R"("normalizer":{"type":"NFC"},"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits"},)"
      R"({"type":"Split","pattern":{"Regex":"\\b\\p{L}+|\\s"},"behavior":"MergedWithPrevious"},{"type":"ByteLevel"}]},)"
      R"("decoder":{"type":"ByteLevel"},"model":{"ignore_merges":true,)"
      R"("vocab":{"a":1,"b":2,"Ġ":3,"ab":4,"Ġab":5,"Ã":6,"©":7},"merges":[["a","b"],["Ġ","ab"]]}})";
  const std::string fallback =
      "{" + added +
      R"("normalizer":{"type":"Prepend","prepend":"▁"},"pre_tokenizer":{"type":"Metaspace","replacement":"▁"},)"
      R"("decoder":{"type":"Metaspace","replacement":"▁"},"post_processor":{"type":"TemplateProcessing",)"
      R"("single":[{"SpecialToken":{"id":"s"}}],"special_tokens":{"s":{"ids":[0]}}},"model":{"byte_fallback":true,)"
      R"("unk_token":"?","vocab":{"a":1,"▁":2,"▁a":3,"▁▁":4,"<0xC3>":5,"<0xA9>":6,"?":7},"merges":["▁ a","▁ ▁"]}})";
  std::vector<std::string> seeds;
  for (const auto& [file, name] :
       {std::pair(bytes, ""), std::pair(bytes, "Qwen2"), std::pair(bytes, "Cohere"), std::pair(fallback, ""),
        std::pair(fallback, "Llama"), std::pair(fallback, "Gemma")}) {
    seeds.push_back(file + "\f" + R"({"eos_token":"<e>","added_tokens_decoder":{"21":{"content":"\n"}},)" +
                    R"("tokenizer_class":")" + name + "Tokenizer\"}\f" +
                    "ab ab  a 12 é e\u0301\u0323 \u1100\u1161\u11a8 <e> b a\n😀");
  }
  return seeds;
}

}  // namespace

Target tokenizer_target() { return {"tokenizer", check_tokenizer, tokenizer_seeds}; }

}  // namespace pptrain::testing
