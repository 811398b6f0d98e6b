#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pptrain/base/files.hpp"

namespace pptrain {

/// The value of one key as the user wrote it. Each accessor refuses a value of the wrong form, and names its place.
struct Value {
  enum class Kind : uint8_t { text, integer, real, boolean, list, other };

  Kind kind = Kind::other;
  std::string spelling;  ///< the text itself, or else how it was written
  double number = 0;
  int64_t whole = 0;
  std::vector<Value> items;
  std::string key;
  std::string origin;  ///< "run.toml, line 7" or "--set"

  bool is(std::string_view word) const { return kind == Kind::text && spelling == word; }
  [[noreturn]] void reject(std::string_view expected) const;

  std::string text() const;
  /// With a leading ~ expanded, as a shell would.
  fs::path path() const;
  bool boolean() const;
  std::optional<bool> boolean_or_auto() const;
  int64_t integer(int64_t least, int64_t most = INT32_MAX) const;
  std::optional<int64_t> integer_or_auto(int64_t least, int64_t most = INT32_MAX) const;
  double positive() const;
  double not_negative() const;
  /// In [0, 1).
  double fraction() const;
  /// From "12GiB" and the like.
  int64_t bytes() const;
  /// A single value counts as a list of one.
  std::vector<Value> list() const;

  template <class T>
  T choice(std::initializer_list<std::pair<std::string_view, T>> options) const {
    std::string names;
    for (const auto& [name, meaning] : options) {
      if (is(name)) return meaning;
      names.append(names.empty() ? "one of \"" : ", \"").append(name).append("\"");
    }
    reject(names);
  }
};

}  // namespace pptrain
