#include "pptrain/text/tokenizer.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

namespace {

class Configs final : public ModelFiles {
 public:
  Configs(std::string_view model_type, std::string_view named_class)
      : ModelFiles("configs"),
        file_(fmt::format(R"({{"model_type": "{}", "tokenizer_class": "{}"}})", model_type, named_class)) {}

  std::optional<fs::path> find(const std::string& file) override {
    return file.ends_with("config.json") ? std::optional(file_.path()) : std::nullopt;
  }

 private:
  TemporaryFile file_;
};

std::string class_for(std::string_view model_type, std::string_view named_class) {
  Configs files(model_type, named_class);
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
  CHECK(class_for("cohere2", "") == "CohereTokenizer");
}
