#include "answer_text.hpp"

#include "pptrain/base/json.hpp"
#include "pptrain/text/chatml.hpp"
#include "pptrain/text/tokenizer_files.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {

AnswerText::AnswerText(ModelFiles& model, const fs::path& adapter, const Config& config, bool as_chat) {
  AdaptedFiles files(model, adapter);
  if (!files.find("tokenizer.json")) {
    stops_ = configured_stop_tokens(files);
    return;
  }
  tokenizer_.emplace(files);
  if (as_chat) templates_ = tokenizer_->settings().templates;
  const auto& named = config.data.front().chat_template;
  if (as_chat && named && named != "model" && !fs::exists(adapter / "tokenizer_config.json")) {
    templates_.usual = named == chatml_name ? chatml_template(*tokenizer_) : read_chat_template(*named);
    templates_.with_tools.reset();
  }
  stops_ = stop_tokens(files, *tokenizer_, templates_);
}

const Tokenizer& AnswerText::tokenizer() const {
  if (!tokenizer_) refuse("the model has no tokenizer.json. Add one, or give --prompts with records of input_ids");
  return *tokenizer_;
}

ChatJson AnswerText::spell(std::span<const int32_t> before, std::span<const int32_t> tokens) const {
  if (!tokenizer_) return std::vector(tokens.begin(), tokens.end());
  std::vector all(before.begin(), before.end());
  all.insert(all.end(), tokens.begin(), tokens.end());
  return tokenizer_->decode_after(all, before.size());
}

std::string AnswerPrinter::unprinted() const {
  return printable(tokenizer_.decode_after(recent_, printed_tokens_), "\n\t");
}

void AnswerPrinter::extend(int32_t token) {
  recent_.push_back(token);
  const std::string text = unprinted();
  if (text.empty() || text.ends_with("\uFFFD")) return;  // a character may take several tokens
  output_ << text << std::flush;
  recent_.erase(recent_.begin(), recent_.begin() + static_cast<int64_t>(printed_tokens_));
  printed_tokens_ = recent_.size();
}

}  // namespace pptrain
