#include "foreign_settings.hpp"

#include <charconv>
#include <cmath>

namespace pptrain {
namespace {

constexpr size_t most_entries = 1000;

bool is_whole(double number) { return number == std::floor(number) && std::abs(number) < 0x1p53; }

}  // namespace

ForeignSettings::ForeignSettings(const Json& values, std::string prefix, Draft& draft)
    : prefix_(std::move(prefix)), draft_(draft) {
  if (!values.is_null() && !values.is_object()) {
    refuse("{} must be a mapping of keys to values", prefix_.substr(0, prefix_.size() - 1));
  }
  if (values.size() > most_entries) refuse("a mapping has over {} keys. Import a training config", most_entries);
  for (const auto& [key, value] : values.items()) {
    const bool is_blank = value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
    if (!is_blank) values_[key] = value;
  }
}

void ForeignSettings::reject(const std::string& key, std::string_view expected) const {
  refuse("{}{} must be {}", prefix_, key, expected);
}

Words ForeignSettings::keys() const {
  Words names;
  for (const auto& [key, value] : values_.items()) names.push_back(key);
  return names;
}

Json ForeignSettings::take(const std::string& key) {
  Json value = peek(key);
  values_.erase(key);
  return value;
}

std::optional<std::string> ForeignSettings::text(const std::string& key) {
  const Json value = take(key);
  if (value.is_null()) return std::nullopt;
  if (!value.is_string() && !value.is_number()) reject(key, "some text");
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::optional<double> ForeignSettings::number(const std::string& key) {
  if (!has(key)) return std::nullopt;
  const Json value = take(key);
  const std::string digits = value.is_string() ? value.get<std::string>() : value.dump();
  double found = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), found);
  if (error != std::errc() || *end != '\0' || !std::isfinite(found)) reject(key, "a number");
  return found;
}

std::optional<int64_t> ForeignSettings::count(const std::string& key) {
  const std::optional<double> found = number(key);
  if (found && (!is_whole(*found) || std::abs(*found) > INT32_MAX)) reject(key, "a whole number below 2^31");
  return found ? std::optional(static_cast<int64_t>(*found)) : std::nullopt;
}

bool ForeignSettings::flag(const std::string& key, bool fallback) {
  const Json value = take(key);
  if (!value.is_null() && !value.is_boolean()) reject(key, "true or false");
  return value.is_null() ? fallback : value.get<bool>();
}

Words ForeignSettings::words(const std::string& key) {
  const Json value = take(key);
  if (value.size() > most_entries) reject(key, fmt::format("a list of at most {}", most_entries));
  Words found;
  for (const Json& item : value) {
    if (value.is_object() || !item.is_string()) reject(key, "a list of names");
    found.push_back(item);
  }
  return found;
}

std::vector<ForeignSettings> ForeignSettings::mappings(const std::string& key) {
  const Json list = take(key);
  if ((!list.is_null() && !list.is_array()) || list.size() > most_entries) {
    reject(key, fmt::format("a list of at most {} entries", most_entries));
  }
  std::vector<ForeignSettings> found;
  for (const Json& item : list) found.emplace_back(item, fmt::format("{}{}[{}].", prefix_, key, found.size()), draft_);
  return found;
}

void ForeignSettings::carry(const std::string& key, const std::string& ours, std::optional<double> fallback) {
  const std::optional<double> value = has(key) ? number(key) : fallback;
  if (value) draft_.set(ours, is_whole(*value) ? Json(static_cast<int64_t>(*value)) : Json(*value));
}

void ForeignSettings::note_unless(const std::string& key, const Json& ours, std::string_view difference) {
  if (has(key) && take(key) != ours) note(key, difference);
}

void ForeignSettings::finish(std::string_view harmless, std::string_view harmless_if_off) {
  for (const auto& [key, value] : values_.items()) {
    if (is_among(key, harmless)) {
      draft_.leave_out(prefix_ + key);
    } else if ((value != false && value != 0) || !is_among(key, harmless_if_off)) {
      note(key, "pptrain has no such setting.");
    }
  }
  values_.clear();
}

}  // namespace pptrain
