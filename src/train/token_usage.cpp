#include "token_usage.hpp"

#include <unordered_set>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

constexpr int64_t most_sampled_tokens = 2'000'000;

bool is_blank(const std::string& text) { return text.find_first_not_of(" \t\r\n") == std::string::npos; }

const Tokenizer* tokenizer_at_hand(const Dataset& dataset, ModelFiles& files) {
  try {
    return files.find_local("tokenizer.json") ? dataset.tokenizer.get().get() : nullptr;
  } catch (const Refusal&) {  // records of ids need none
    return nullptr;
  }
}

}  // namespace

TokenUsage::TokenUsage(const Dataset& dataset, ModelFiles& files, int vocabulary)
    : counts_(vocabulary), tokenizer_(tokenizer_at_hand(dataset, files)) {
  const auto share = static_cast<double>(most_sampled_tokens) / static_cast<double>(dataset.train.token_count());
  for (int64_t index = 0; index < dataset.train.size(); ++index) {
    if ((RandomKey{}.with(index).uniform() + 1) / 2 > share) continue;
    const Examples one = dataset.train.range(index, index + 1);
    for (const ExampleView& half : halves_of(one[0])) count(half);
  }
  for (const std::string& added : tokenizer_ ? tokenizer_->added_tokens() : std::vector<std::string>()) {
    // Some tokenizers add runs of spaces or line ends.
    if (is_blank(added)) continue;
    const std::vector<int32_t> ids = tokenizer_->encode(added).ids;
    if (!ids.empty() && ids.back() < vocabulary) counts_[ids.back()].is_added = true;
  }
}

void TokenUsage::count(const ExampleView& example) {
  std::unordered_set<int32_t> targets;
  for (int64_t at = 1; at < example.length(); ++at) {
    const int32_t label = example.labels[at];
    if (label < 0) continue;
    targets.insert(label);
    if (at + 1 < example.length() && example.labels[at + 1] >= 0) continue;
    // Text that was templated beforehand ends with a line break after its terminator.
    const bool ends_blank = example.labels[at - 1] >= 0 && tokenizer_ && is_blank(tokenizer_->decode({&label, 1}));
    ++counts_[ends_blank ? example.labels[at - 1] : label].times_as_last_target;
  }
  for (const int32_t token : targets) ++counts_[token].examples_as_target;
  for (const int32_t token : std::unordered_set(example.tokens.begin(), example.tokens.end() - 1))
    ++counts_[token].examples;
  ++examples_;
}

std::vector<int32_t> TokenUsage::structural_tokens(TokenTable table) const {
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < vocabulary(); ++token) {
    const Counts& counts = counts_[token];
    const double share = (table == TokenTable::head ? counts.examples_as_target : counts.examples) / examples_;
    // An untrained token that is rare in the text does no harm.
    if (share > (counts.is_added ? 0.01 : 0.9)) tokens.push_back(token);
  }
  return tokens;
}

std::vector<int32_t> TokenUsage::terminators() const {
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < vocabulary(); ++token) {
    const Counts& counts = counts_[token];
    if (counts.is_added && 2 * counts.times_as_last_target > counts.examples_as_target) tokens.push_back(token);
  }
  return tokens;
}

}  // namespace pptrain
