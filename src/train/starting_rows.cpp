#include "starting_rows.hpp"

#include <algorithm>

namespace pptrain {
namespace {

/// The ordinary tokens of its name: "im", "_" and "start" for <|im_start|>.
std::vector<int32_t> spelling_of(int32_t token, const Tokenizer& tokenizer) {
  constexpr std::string_view brackets = "<|>[] ";
  const std::string text = tokenizer.decode({&token, 1});
  const size_t first = text.find_first_not_of(brackets);
  if (first == std::string::npos) return tokenizer.spell(text);
  return tokenizer.spell(text.substr(first, text.find_last_not_of(brackets) + 1 - first));
}

/// Chooses the frozen rows whose mean a token starts at.
struct RowSources {
  const FrozenTables& tables;
  const TokenUsage& usage;
  std::set<int32_t> blank;           ///< rows that mean nothing yet
  std::vector<int32_t> terminators;  ///< that this table has to write

  std::vector<int32_t> of(int32_t token) const {
    if (!blank.contains(token)) return {token};
    const auto is_of_no_use = [&](int32_t source) { return blank.contains(source) || source >= usage.vocabulary(); };
    // The model already knows where a text ends.
    const auto end = std::ranges::find_if_not(tables.end_tokens(), is_of_no_use);
    if (std::ranges::count(terminators, token) > 0 && end != tables.end_tokens().end()) return {*end};
    std::vector<int32_t> pieces = usage.tokenizer() ? spelling_of(token, *usage.tokenizer()) : std::vector<int32_t>();
    std::erase_if(pieces, is_of_no_use);
    // With one piece, it would be that token's twin, and in the head take half of its probability.
    if (std::set(pieces.begin(), pieces.end()).size() < 2) pieces.push_back(tables.mean_token());
    return pieces;
  }
};

}  // namespace

std::vector<float> starting_rows(const LoadedModel& model, const FrozenTables& tables, TokenTable table,
                                 const std::optional<TokenUsage>& usage, bool restarts) {
  const ModelSpec& spec = model.setup().spec;
  const std::span<const int32_t> tokens = model.starting_adapter().new_tokens(table);
  std::vector suspects(tokens.begin(), tokens.end());
  std::ranges::copy(tables.end_tokens(), std::back_inserter(suspects));
  std::set<int32_t> blank = tables.untrained(table, suspects);
  blank.insert(model.files().new_tokens().begin(), model.files().new_tokens().end());
  if (!restarts) blank.clear();

  std::vector<std::vector<int32_t>> sources;
  std::set<int32_t> wanted;
  if (usage) {
    const bool writes = table == TokenTable::head || spec.tied_embeddings;
    const RowSources choice{tables, *usage, blank, writes ? usage->terminators() : std::vector<int32_t>()};
    for (const int32_t token : tokens)
      std::ranges::copy(sources.emplace_back(choice.of(token)), std::inserter(wanted, wanted.end()));
  }
  const auto rows = tables.rows(table, wanted);
  std::vector<float> values(sources.size() * spec.hidden);
  for (size_t at = 0; at < sources.size(); ++at) {
    const auto own = std::span(values).subspan(at * spec.hidden, spec.hidden);
    for (const int32_t source : sources[at]) std::ranges::transform(own, rows.at(source), own.begin(), std::plus());
    for (float& value : own) value /= static_cast<float>(sources[at].size());
  }
  return values;
}

}  // namespace pptrain
