#pragma once

// The rule for every field of a record or a turn: one that changes what is trained is honoured or refused, and any
// other is listed. A reader takes what it honours out of a FieldSet, and `check_rest` judges what is left.

#include "fields.hpp"

namespace pptrain {

using NameList = std::span<const char* const>;

// Where a record has several names of one list, the first counts.
inline constexpr std::array turn_list_names{"messages", "interactions", "conversations", "conversation"};
inline constexpr std::array prompt_names{"instruction", "prompt", "query", "question", "input"};
inline constexpr std::array passage_names{"instruction", "input", "context", "passage", "query", "question"};
inline constexpr std::array answer_names{"output", "response", "completion"};
inline constexpr std::array chosen_names{"chosen", "chosen_response", "chosen_messages"};
inline constexpr std::array rejected_names{"rejected", "rejected_response", "rejected_messages"};
inline constexpr std::array system_names{"system", "system_prompt", "system_message", "system_instruction"};
inline constexpr std::array tool_list_names{"tools", "available_tools", "functions"};
inline constexpr std::array reasoning_names{
    "reasoning_content", "reasoning", "thinking",    "thinking_content", "thought", "thoughts", "think",
    "reasoning_trace",   "cot",       "complex_cot", "chain_of_thought"};
/// 1 or true where a record, a turn or a token is trained.
inline constexpr std::array training_flag_names{
    "weight",     "loss",        "train",           "training",        "trainable",      "loss_weight",
    "loss_scale", "loss_mask",   "sample_weight",   "step_loss_mask",  "weights",        "loss_weights",
    "loss_masks", "label_mask",  "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask",
    "train_mask", "labels_mask", "response_mask",   "action_mask",     "target_mask"};

/// The fields that a record's reading passed over, by the names that data.ignore_fields takes.
struct UnusedFields {
  std::vector<std::string> unread;
  std::vector<std::string> left_to_template;  ///< used only if the chat template asks for them
};

/// Neither null nor empty.
bool is_filled(const Fields& value);
/// Also as the text of a CSV cell.
bool is_list(const Fields& value);
/// True, 1 and "yes", or their opposites, in any spelling.
std::optional<bool> as_flag(const Fields& value);

/// A record, a turn or a part of one, with its known fields in their usual spelling.
class FieldSet {
 public:
  /// `place` is as in "messages[2].", and empty for the record.
  FieldSet(Fields object, std::string place, UnusedFields& unused);

  /// Drops the fields of data.ignore_fields. There, those of a turn stand after its role, as in "user.weight".
  void ignore(const DataSource& source, std::string_view role = "");

  const Fields& all() const { return object_; }
  const Fields& operator[](const char* name) const { return value_of(object_, name); }
  /// The first that is filled, or null.
  const char* find(NameList names) const;
  Fields take(const char* name);
  std::string take_text(const char* name);
  /// The value of a field that has several names. Two that differ are refused.
  Fields take_synonyms(NameList names);
  /// Whether it is to be trained, and the field that says so. Null if none does.
  std::pair<bool, const char*> take_training_flag();
  void pass_over(const char* name);

  /// Refuses a field that is left if it changes what is trained, and otherwise lists it.
  /// Returns the strings of a turn, which go to the template.
  Fields check_rest();
  /// "NAME `why`. `remedy`, or" and how to ignore it.
  [[noreturn]] void refuse_field(std::string_view name, std::string_view why, std::string_view remedy) const;

 private:
  void check(const std::string& name, const Fields& value) const;

  Fields object_;
  std::string place_;
  std::string scope_;
  UnusedFields& unused_;
  bool has_flags_ = false;
};

}  // namespace pptrain
