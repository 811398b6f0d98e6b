#include "token_record.hpp"

#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"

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

void apply_mask(FieldSet& record, const char* name, const Fields& mask, Fields& labels) {
  if (mask.size() != labels.size()) {
    record.refuse_field(name, fmt::format("has {} entries for {} tokens", mask.size(), labels.size()),
                        "Give one for each");
  }
  for (size_t i = 0; i < mask.size(); ++i) {
    const std::optional<bool> trained = as_flag(mask[i]);
    if (!trained) record.refuse_field(name, fmt::format("has {:.40}", mask[i].dump()), "Give only 0 and 1");
    if (!*trained) labels[i] = ignored_label;
  }
  record.take(name);
}

/// Otherwise the record holds several examples, which must not attend to each other.
bool counts_up(const Fields& positions) {
  if (!positions.is_array()) return false;
  for (size_t i = 0; i < positions.size(); ++i) {
    if (positions[i] != i) return false;
  }
  return true;
}

}  // namespace

Fields take_token_fields(FieldSet& record) {
  Fields fields;
  for (const char* name : {"input_ids", "labels", "attention_mask"}) {
    fields[name] = record[name].is_string() ? unpacked(record.all(), name) : record.take(name);
    record.take(name);
  }
  Fields& labels = fields["labels"];
  if (labels.is_null() && record["label"].is_array()) labels = record.take("label");
  for (const char* name : training_flag_names) {
    const Fields mask = is_list(record[name]) ? unpacked(record.all(), name) : Fields();
    if (mask.empty()) continue;
    if (labels.is_null()) labels = fields["input_ids"];
    if (labels.is_array()) apply_mask(record, name, mask, labels);
  }
  if (counts_up(unpacked(record.all(), "position_ids"))) record.take("position_ids");
  if (unpacked(record.all(), "seq_lengths").size() == 1) record.take("seq_lengths");
  return fields;
}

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
