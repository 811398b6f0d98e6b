#include "field_rules.hpp"

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <unordered_map>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

/// What a field means when no reader has taken it.
enum class Rule : uint8_t { harmless, training_flag, masking_flag, label, mask, media, unsupported };

constexpr std::array other_read_names{"text",
                                      "content",
                                      "history",
                                      "only_last",
                                      "input_ids",
                                      "answer",
                                      "attention_mask",
                                      "role",
                                      "from",
                                      "value",
                                      "solution",
                                      "tool_call_id",
                                      "tool_calls",
                                      "function_call",
                                      "enable_thinking",
                                      "reasoning_effort",
                                      "chat_template_kwargs"};
constexpr std::array label_names{"label", "labels", "kto_tag", "kto_label", "desirable"};
constexpr std::array mask_names{"mask", "masks"};
constexpr std::array media_names{
    "image",      "images",      "image_url",  "image_urls",   "image_path",      "image_paths",     "video",
    "videos",     "video_url",   "video_path", "audio",        "audios",          "audio_url",       "audio_path",
    "ref_audios", "audio_codes", "objects",    "pixel_values", "rejected_images", "rejected_videos", "rejected_audios"};
constexpr std::array unsupported_names{
    "margin",         "ref_chosen_logps", "ref_rejected_logps", "ref_logps",         "prompt_ids",
    "completion_ids", "chosen_ids",       "rejected_ids",       "seq_lengths",       "position_ids",
    "cu_seqlens",     "rejected_tools",   "positive_messages",  "negative_messages", "teacher_prompt",
    "documents",      "train_detail",     "training_detail",    "tool_responses",    "reasoning_training_detail",
    "ipython",        "reasoning_details"};

/// The same for "Input", "INPUT " and "input", and for "toolCalls" and "tool_calls".
std::string squeezed(std::string_view name) {
  std::string letters;
  for (const char letter : name) {
    if (letter >= 'A' && letter <= 'Z') {
      letters += static_cast<char>(letter - 'A' + 'a');
    } else if (letter != '_' && letter != '-' && letter != ' ') {
      letters += letter;
    }
  }
  return letters;
}

struct KnownField {
  const char* name;
  Rule rule;
};

/// The names come from the readers of TRL, Axolotl, LLaMA-Factory, ms-swift and torchtune, and from common data sets.
const KnownField* known_field(std::string_view name) {
  static const auto known = [] {
    std::unordered_map<std::string, KnownField> fields;
    const auto add = [&](Rule rule, std::initializer_list<NameList> lists) {
      for (const NameList list : lists) {
        for (const char* usual : list) fields[squeezed(usual)] = {usual, rule};
      }
    };
    add(Rule::harmless, {turn_list_names, prompt_names, passage_names, answer_names, chosen_names, rejected_names,
                         system_names, tool_list_names, reasoning_names, other_read_names});
    add(Rule::training_flag, {training_flag_names});
    add(Rule::masking_flag, {std::array{"masked"}});
    add(Rule::label, {label_names});
    add(Rule::mask, {mask_names});
    add(Rule::media, {media_names});
    add(Rule::unsupported, {unsupported_names});
    return fields;
  }();
  if (name.starts_with('_')) return nullptr;  // a program's own note
  const auto found = known.find(squeezed(name));
  return found == known.end() ? nullptr : &found->second;
}

/// A CSV cell has a number as its text.
Fields as_number_or_itself(const Fields& value) {
  if (!value.is_string() || value.get_ref<const std::string&>().size() > 32) return value;
  const Fields parsed = Fields::parse(value.get_ref<const std::string&>(), nullptr, false);
  return parsed.is_number() ? parsed : value;
}

bool marks_as_bad(const Fields& label) {
  if (label.is_array()) return std::ranges::any_of(label, [](const Fields& one) { return one == false; });
  if (as_flag(label) == false || as_number_or_itself(label) == -1) return true;
  constexpr std::array words{"bad", "rejected", "undesirable", "incorrect", "wrong", "dislike", "thumbsdown"};
  return label.is_string() && std::ranges::count(words, squeezed(label.get_ref<const std::string&>())) > 0;
}

}  // namespace

bool is_filled(const Fields& value) {
  return value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty();
}

bool is_list(const Fields& value) {
  return value.is_array() || (value.is_string() && value.get_ref<const std::string&>().starts_with('['));
}

std::optional<bool> as_flag(const Fields& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_structured()) return std::nullopt;
  const Fields plain = as_number_or_itself(value);
  if (plain == 0) return false;
  if (plain == 1) return true;
  if (!plain.is_string()) return std::nullopt;
  const std::string word = boost::to_lower_copy(boost::trim_copy(plain.get<std::string>()));
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

FieldSet::FieldSet(Fields object, std::string place, UnusedFields& unused)
    : object_(std::move(object)), place_(std::move(place)), unused_(unused) {
  std::vector<std::pair<std::string, const char*>> respelled;
  for (const auto& [name, value] : object_.items()) {
    const KnownField* known = known_field(name);
    has_flags_ = has_flags_ || (known && (known->rule == Rule::training_flag || known->rule == Rule::masking_flag));
    if (known && known->name != name) respelled.emplace_back(name, known->name);
  }
  for (const auto& [name, usual] : respelled) {
    if (is_filled((*this)[usual]) && (*this)[usual] != object_.at(name)) continue;  // for check_rest to refuse
    Fields value = take(name.c_str());
    object_.erase(name);
    object_[usual] = std::move(value);
  }
}

void FieldSet::ignore(const DataSource& source, std::string_view role) {
  if (!role.empty()) scope_ = std::string(role) + ".";
  for (const std::string& entry : source.ignored_fields) {
    if (!entry.starts_with(scope_)) continue;
    const std::string name = entry.substr(scope_.size());
    const KnownField* known = known_field(name);
    pass_over(known && !object_.contains(name) ? known->name : name.c_str());
  }
}

const char* FieldSet::find(NameList names) const {
  const auto found = std::ranges::find_if(names, [&](const char* name) { return is_filled((*this)[name]); });
  return found == names.end() ? nullptr : *found;
}

Fields FieldSet::take(const char* name) {
  const auto found = object_.find(name);
  return found == object_.end() ? Fields() : std::exchange(*found, nullptr);
}

std::string FieldSet::take_text(const char* name) {
  std::string text = text_of(object_, name, place_);
  take(name);
  return text;
}

Fields FieldSet::take_synonyms(NameList names) {
  const char* first = find(names);
  if (!first) return {};
  Fields value = take(first);
  while (const char* other = find(names)) {
    if (take(other) != value) refuse_field(other, fmt::format("differs from {}{}", place_, first), "Keep one");
  }
  return value;
}

std::pair<bool, const char*> FieldSet::take_training_flag() {
  std::pair<bool, const char*> verdict{true, nullptr};
  if (!has_flags_) return verdict;
  const auto heed = [&](const char* name, bool trained_if) {
    const Fields& value = (*this)[name];
    if (!is_filled(value)) return;
    const std::optional<bool> flag = as_flag(value);
    if (!flag && (as_number_or_itself(value).is_number() || !place_.empty())) {
      refuse_field(name, fmt::format("is {:.40}, and a text is either trained or not", value.dump()), "Make it 0 or 1");
    }
    if (!flag) return;
    if (verdict.second && verdict.first != (flag == trained_if)) {
      refuse_field(name, fmt::format("contradicts {}{}", place_, verdict.second), "Keep one");
    }
    verdict = {flag == trained_if, name};
    take(name);
  };
  for (const char* name : training_flag_names) heed(name, true);
  heed("masked", false);
  return verdict;
}

void FieldSet::pass_over(const char* name) {
  if (is_filled(take(name))) unused_.unread.push_back(scope_ + name);
  object_.erase(name);
}

Fields FieldSet::check_rest() {
  Fields strings = Fields::object();
  for (const auto& [name, value] : object_.items()) {
    const bool for_template = !place_.empty() && value.is_string();
    if (for_template) strings[name] = value;
    if (!is_filled(value)) continue;
    check(name, value);
    (for_template ? unused_.left_to_template : unused_.unread).push_back(scope_ + name);
  }
  return strings;
}

void FieldSet::check(const std::string& name, const Fields& value) const {
  const KnownField* known = known_field(name);
  if (!known) return;
  if (known->name != name) refuse_field(name, fmt::format("differs from {}{}", place_, known->name), "Keep one");
  switch (known->rule) {
    case Rule::harmless:
      return;
    case Rule::label:
      if (!marks_as_bad(value)) return;
      refuse_field(name, fmt::format("is {:.40}, which marks a bad answer", value.dump()), "Take such records out");
    case Rule::training_flag:
    case Rule::masking_flag:
      if (!is_list(value)) return;
      refuse_field(name, "has a value for each token, but the record has no input_ids", "Add them");
    case Rule::mask:
      if (!is_list(value) && !as_flag(value)) return;
      refuse_field(name, "marks what is trained for some trainers, and what is not for others",
                   "Say it with loss_mask, where 1 is trained");
    case Rule::media:
      if (as_flag(value) == false || value == "[]") return;
      refuse_field(name, "holds media, but only text can be trained", "Take such records out");
    case Rule::unsupported:
      if (value == false) return;
      refuse_field(name, "changes what other trainers train, and pptrain cannot follow it", "Take it out");
  }
}

void FieldSet::refuse_field(std::string_view name, std::string_view why, std::string_view remedy) const {
  refuse(R"({}{} {}. {}, or train without the field by data.ignore_fields = ["{}{}"])",
         place_.empty() ? "its " : place_, name, why, remedy, scope_, name);
}

}  // namespace pptrain
