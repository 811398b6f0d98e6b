#include "pptrain/text/tokenizer.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

namespace {

std::string class_for(std::string_view model_type, std::string_view named_class) {
  const std::string config = fmt::format(R"({{"model_type": "{}", "tokenizer_class": "{}"}})", model_type, named_class);
  MemoryModel files{{"config.json", config}, {"tokenizer_config.json", config}};
  return read_tokenizer_settings(files).class_name;
}

}  // namespace

TEST_CASE("the model's type can overrule the tokenizer class that its files name, as in AutoTokenizer") {
  CHECK(class_for("llama", "LlamaTokenizerFast") == "LlamaTokenizer");
  CHECK(class_for("mistral", "LlamaTokenizer").empty());
  CHECK(class_for("phi3", "LlamaTokenizer").empty());
  CHECK(class_for("qwen2", "LlamaTokenizerFast") == "Qwen2Tokenizer");
  CHECK(class_for("qwen3", "PreTrainedTokenizerFast") == "PreTrainedTokenizer");
  CHECK(class_for("gemma3_text", "") == "GemmaTokenizer");
  CHECK(class_for("cohere", "") == "CohereTokenizer");
}
