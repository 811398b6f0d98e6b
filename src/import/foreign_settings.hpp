#pragma once

#include <optional>

#include "draft.hpp"
#include "pptrain/base/globs.hpp"

namespace pptrain {

using Words = std::vector<std::string>;

/// One mapping of another trainer's file. Reading a key uses it up, and `finish` reports all that are left. So no
/// setting can be lost in silence.
class ForeignSettings {
 public:
  /// `prefix` stands before the keys in messages, as in "datasets[0].".
  ForeignSettings(const Json& values, std::string prefix, Draft& draft);

  Draft& draft() const { return draft_; }
  const std::string& prefix() const { return prefix_; }
  /// A key that is null or empty counts as absent.
  bool has(const std::string& key) const { return values_.contains(key); }
  const Json& peek(const std::string& key) const { return field(values_, key.c_str()); }
  Words keys() const;
  Json take(const std::string& key);
  std::optional<std::string> text(const std::string& key);
  std::optional<double> number(const std::string& key);
  std::optional<int64_t> count(const std::string& key);
  bool flag(const std::string& key, bool fallback = false);
  /// A list, or a single word.
  Words words(const std::string& key);
  ForeignSettings mapping(const std::string& key) { return {take(key), prefix_ + key + ".", draft_}; }
  std::vector<ForeignSettings> mappings(const std::string& key);

  /// Sets our key to that number, or else to the other trainer's default.
  void carry(const std::string& key, const std::string& ours, std::optional<double> fallback = {});
  void note(const std::string& key, std::string_view difference) const { draft_.note(prefix_ + key, difference); }
  /// Notes the difference if the key has any other value than the one by which pptrain works.
  void note_unless(const std::string& key, const Json& ours, std::string_view difference);
  /// Both are globs for `is_among`: of keys that never change the result, and of those that do only if they are on.
  /// No value is printed, since one may be a secret.
  void finish(std::string_view harmless, std::string_view harmless_if_off = "");

 private:
  [[noreturn]] void reject(const std::string& key, std::string_view expected) const;

  Json values_ = Json::object();
  std::string prefix_;
  Draft& draft_;
};

}  // namespace pptrain
