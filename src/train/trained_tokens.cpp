#include "trained_tokens.hpp"

#include <fmt/ranges.h>

#include <sstream>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/text/tokenizer_files.hpp"
#include "pptrain/text/unicode.hpp"
#include "starting_rows.hpp"

namespace pptrain {
namespace {

constexpr const char* trained_tokens_key = "the list of trained tokens";

std::set<int32_t> tokens_in_identity(const Identity& stored) {
  std::istringstream ids(stored.contains(trained_tokens_key) ? stored.at(trained_tokens_key) : "");
  return {std::istream_iterator<int32_t>(ids), {}};
}

std::string names_of(const std::set<int32_t>& tokens, const Tokenizer* tokenizer) {
  constexpr size_t most_named_tokens = 8;
  std::vector<std::string> names;
  names.reserve(tokens.size());
  for (const int32_t id : tokens) {
    names.push_back(tokenizer ? fmt::format("{} ({})", printable(tokenizer->decode({&id, 1})), id)
                              : fmt::format("id {}", id));
  }
  return list_some(names, most_named_tokens, ", ");
}

}  // namespace

TrainedTokens::TrainedTokens(const World& world, const Config& config, LoadedModel& model, const Identity& stored,
                             bool has_pairs)
    : world_(world), config_(config), model_(model), has_pairs_(has_pairs), is_final_(!stored.empty()) {
  const std::optional<std::vector<TokenName>>& listed = config.lora.train_tokens;
  std::vector<int32_t> tokens;
  if (world.is_root()) {
    if (listed && listed->empty() && model.setup().adapter.has_tokens()) {
      refuse(R"(lora.train_tokens is "none", but the adapter in {} trains tokens. Remove the key, or lora.init_from)",
             config.lora.init_from->string());
    }
    std::set<int32_t> chosen = model.files().configured_tokens(config.lora, model.setup().spec);
    if (!listed) chosen.merge(tokens_in_identity(stored));
    tokens.assign(chosen.begin(), chosen.end());
  }
  world.broadcast(tokens);
  world.broadcast(is_final_);
  take({tokens.begin(), tokens.end()});
}

void TrainedTokens::take(const std::set<int32_t>& tokens) {
  tokens_.insert(tokens.begin(), tokens.end());
  model_.train_tokens(tokens_);
  const auto has_new = [&](TokenTable table) { return !model_.starting_adapter().new_tokens(table).empty(); };
  if (!world_.is_root() || !has_pairs_ || !config_.lora.init_from || std::ranges::none_of(token_tables, has_new))
    return;
  refuse(
      "the job would train tokens that the adapter in {} lacks, and DPO keeps the form of the adapter that it starts "
      "from. Take them out of model.add_tokens and lora.train_tokens, or fine-tune with them first",
      config_.lora.init_from->string());
}

void TrainedTokens::take_untrained(const std::set<int32_t>& untrained, const std::optional<TokenUsage>& usage) {
  const bool searches = !config_.lora.train_tokens && !is_final_;
  if (searches && !has_pairs_) return take(untrained);
  if (!usage) return;
  const std::string fault = fmt::format("the data depends on tokens that this model has never trained: {}",
                                        names_of(untrained, usage->tokenizer()));
  if (searches) {
    refuse(
        "{}. DPO cannot teach them, since both answers have them. Fine-tune on chats first, and name that adapter in "
        R"(lora.init_from. lora.train_tokens = "none" trains anyway)",
        fault);
  }
  log("pptrain: warning: {}. This run leaves their rows as they are, so the model may not learn to use them, nor to "
      "stop "
      "at one",
      fault);
}

void TrainedTokens::settle(WeightSource& weights, const std::optional<TokenUsage>& usage) {
  const Tokenizer* tokenizer = usage ? usage->tokenizer() : nullptr;
  const FrozenTables tables(world_, model_, weights,
                            tokenizer ? stop_tokens(model_.files(), *tokenizer, {}) : std::vector<int32_t>());
  std::set<int32_t> untrained;
  for (const TokenTable table : token_tables) {
    std::vector<int32_t> needed = usage ? usage->structural_tokens(table) : std::vector<int32_t>();
    std::erase_if(
        needed, [&](int32_t token) { return std::ranges::count(model_.setup().adapter.tokens_in(table), token) > 0; });
    untrained.merge(tables.untrained(table, needed));
  }
  if (!untrained.empty()) take_untrained(untrained, usage);
  is_final_ = true;

  for (const AdapterTensor& tensor : token_tensors(model_.setup().spec, model_.setup().adapter)) {
    if (model_.starting_adapter().new_tokens(tensor.table).empty()) continue;
    // DPO must start as the model that is its reference.
    model_.start_rows_at(tensor.table, starting_rows(model_, tables, tensor.table, usage, !has_pairs_));
  }
  std::set<int32_t> all;
  for (const std::vector<int32_t>& list : model_.setup().adapter.tokens) all.insert(list.begin(), list.end());
  if (usage && !all.empty()) log("Trained tokens: {}", names_of(all, tokenizer));
}

Identity TrainedTokens::identity() const {
  if (!is_final_ || tokens_.empty()) return {};
  return {{trained_tokens_key, fmt::format("{}", fmt::join(tokens_, " "))}};
}

}  // namespace pptrain
