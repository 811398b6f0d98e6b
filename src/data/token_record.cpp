#include "token_record.hpp"

#include "pptrain/core/error.hpp"
#include "pptrain/core/numbers.hpp"

namespace pptrain {
namespace {

std::vector<int32_t> read_ids(const Fields& record, const char* name, int vocabulary, bool may_be_ignored) {
  const Fields list = unpacked(record, name);
  if (!list.is_array()) refuse("{} is a {}, but must be a list of token ids", name, list.type_name());
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const Fields& item : list) {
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

}  // namespace

Example read_token_record(const Fields& record, int vocabulary) {
  Example example{read_ids(record, "input_ids", vocabulary, false), {}};
  example.labels = has_any(record, {"labels"}) ? read_ids(record, "labels", vocabulary, true) : example.tokens;
  check_length("labels", example.labels.size(), example);
  const Fields mask = unpacked(record, "attention_mask");
  if (mask.is_null()) return example;
  if (!mask.is_array() ||
      !std::all_of(mask.begin(), mask.end(), [](const Fields& bit) { return bit.is_number_unsigned() && bit <= 1; })) {
    refuse("attention_mask must be a list of 0 and 1. Give each example a record of its own");
  }
  return without_padding(example, mask);
}

}  // namespace pptrain
