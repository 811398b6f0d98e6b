#include "pptrain/text/extended_files.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/text/chatml.hpp"
#include "pptrain/text/unicode.hpp"
#include "tokenizer_draft.hpp"

namespace pptrain {

/// A file that has a path only in this process, so that a killed job leaves nothing behind.
class MemoryFile {
 public:
  MemoryFile() : descriptor_(memfd_create("pptrain", MFD_CLOEXEC)) {
    if (descriptor_ < 0) fail("cannot hold the tokenizer with its added tokens in memory: {}", std::strerror(errno));
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  fs::path path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

 private:
  int descriptor_;
};

namespace {

void require_utf8_token(const std::string& text, const char* key) {
  if (!is_utf8(text)) refuse("{} has a token that is not UTF-8. Set the terminal to that", key);
}

/// In the order in which they are added.
std::vector<std::string> tokens_to_add(const Config& config) {
  std::vector<std::string> texts = config.model.add_tokens;
  if (std::ssize(texts) > most_trained_tokens)
    refuse("model.add_tokens has {} tokens, and pptrain adds at most {}. Shorten it", texts.size(),
           most_trained_tokens);
  for (const std::string& text : texts) require_utf8_token(text, "model.add_tokens");
  const auto names_chatml = [](const DataSource& source) { return source.chat_template == chatml_name; };
  if (std::ranges::any_of(config.data, names_chatml) || std::ranges::any_of(config.eval_data, names_chatml))
    texts.insert(texts.end(), chatml_tokens.begin(), chatml_tokens.end());
  return texts;
}

int32_t id_of_listed(const std::string& text, const Tokenizer& tokenizer) {
  require_utf8_token(text, "lora.train_tokens");
  const std::vector<int32_t> ids = tokenizer.encode(text).ids;
  if (ids.size() == 1) return ids[0];
  refuse(R"(lora.train_tokens has "{}", which is {} tokens. Make it one with model.add_tokens, or give ids)",
         printable(text), ids.size());
}

}  // namespace

ExtendedFiles::ExtendedFiles(const std::string& path) : ExtendedFiles(open_model(path)) {}

ExtendedFiles::ExtendedFiles(std::unique_ptr<ModelFiles> model) : ModelFiles(model->name()), model_(std::move(model)) {}

ExtendedFiles::~ExtendedFiles() = default;

std::optional<fs::path> ExtendedFiles::find(const std::string& file) {
  return changed_.contains(file) ? changed_.at(file)->path() : model_->find(file);
}

std::optional<fs::path> ExtendedFiles::find_local(const std::string& file) {
  return changed_.contains(file) ? changed_.at(file)->path() : model_->find_local(file);
}

int ExtendedFiles::add_tokens(const Config& config, const ModelSpec& model) {
  const std::optional<fs::path>& adapter = config.lora.init_from;
  const TokenLists inherited =
      adapter && fs::exists(*adapter / adapter_config_name) ? read_trained_tokens(*adapter, model) : TokenLists{};
  int32_t last_inherited = -1;
  for (const std::vector<int32_t>& list : inherited) {
    if (!list.empty()) last_inherited = std::max(last_inherited, std::ranges::max(list));
  }
  const bool inherits = last_inherited >= 0 && fs::exists(*adapter / "tokenizer.json") && find("tokenizer.json");
  const std::vector<std::string> texts = tokens_to_add(config);
  const int vocabulary = vocabulary_with(inherited, model);
  if (texts.empty() && !inherits) return vocabulary;

  TokenizerDraft draft(*model_, model.vocabulary + most_trained_tokens);
  if (inherits) draft.add_tokens_of(*adapter / "tokenizer.json", last_inherited);
  const int32_t first_new = draft.size();
  for (const std::string& text : texts) named_tokens_.insert(draft.add_special(text));
  new_tokens_ = {named_tokens_.lower_bound(first_new), named_tokens_.end()};
  for (const auto& [name, text] : draft.changed_files())
    File((changed_[name] = std::make_unique<MemoryFile>())->path(), File::Mode::append).write(text);
  return new_tokens_.empty() ? vocabulary : std::max(vocabulary, draft.size());
}

std::set<int32_t> ExtendedFiles::configured_tokens(const LoraSettings& settings, const ModelSpec& model) {
  if (settings.train_tokens && settings.train_tokens->empty()) {
    if (new_tokens_.empty() || *new_tokens_.rbegin() < model.tensors.at(tensor_names::embedding).rows) return {};
    refuse(
        R"(lora.train_tokens is "none", but the model has no rows for the tokens that model.add_tokens or ChatML adds. )"
        "Remove the key, so that the adapter holds them");
  }
  std::set<int32_t> tokens = new_tokens_;
  std::optional<Tokenizer> tokenizer;
  for (const TokenName& name : settings.train_tokens.value_or(std::vector<TokenName>())) {
    const int32_t id = name.id ? *name.id : id_of_listed(name.text, tokenizer ? *tokenizer : tokenizer.emplace(*this));
    if (id >= model.vocabulary)
      refuse("lora.train_tokens has the id {}, but the model's ids end at {}. Take it out", id, model.vocabulary - 1);
    tokens.insert(id);
  }
  return tokens;
}

void ExtendedFiles::assume_tokens(const Config& config, ModelSpec& model, AdapterSpec& adapter) {
  const std::vector<std::string> added = tokens_to_add(config);
  std::set texts(added.begin(), added.end());
  std::set<int32_t> tokens;
  for (const TokenName& name : config.lora.train_tokens.value_or(std::vector<TokenName>()))
    name.id ? void(tokens.insert(*name.id)) : void(texts.insert(name.text));
  if (texts.empty() || find("tokenizer.json")) {
    model.vocabulary = add_tokens(config, model);
    tokens = configured_tokens(config.lora, model);
    if (!config.lora.train_tokens) tokens.insert(named_tokens_.begin(), named_tokens_.end());
  } else {
    for (size_t i = 0; i < texts.size(); ++i) tokens.insert(model.vocabulary++);
  }
  adapter.train_tokens(tokens);
  model.vocabulary = vocabulary_with(adapter.tokens, model);
}

}  // namespace pptrain
