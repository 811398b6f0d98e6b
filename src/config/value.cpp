#include "value.hpp"

#include <cmath>
#include <map>
#include <sstream>

#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {
namespace {

bool is_number(const Value& value) {
  return (value.kind == Value::Kind::integer || value.kind == Value::Kind::real) && std::isfinite(value.number);
}

}  // namespace

void Value::reject(std::string_view expected) const {
  refuse("{0}: {1} is {2}{3}{2}, but must be {4}", origin, key, kind == Kind::text ? "\"" : "", spelling, expected);
}

std::string Value::text() const {
  // On the command line, a name such as 2027 has no quotes.
  const bool bare = origin == "--set" && kind != Kind::list;
  if ((kind != Kind::text && !bare) || spelling.empty()) reject("some text in quotes");
  return spelling;
}

fs::path Value::path() const {
  const std::string written = text();
  const auto home = environment("HOME");
  return home && written.starts_with("~/") ? *home + written.substr(1) : written;
}

bool Value::boolean() const {
  if (kind != Kind::boolean) reject("true or false, without quotes");
  return whole != 0;
}

int64_t Value::integer(int64_t least, int64_t most) const {
  const bool exact_real = kind == Kind::real && std::abs(number) < 0x1p53 && number == std::floor(number);
  const int64_t result = exact_real ? static_cast<int64_t>(number) : whole;
  if ((kind != Kind::integer && !exact_real) || result < least || result > most) {
    reject(fmt::format("a whole number from {} to {}", least, most));
  }
  return result;
}

std::optional<int64_t> Value::integer_or_auto(int64_t least, int64_t most) const {
  if (is("auto")) return std::nullopt;
  if (kind == Kind::text) reject("\"auto\", or a whole number without quotes");
  return integer(least, most);
}

double Value::positive() const {
  if (!is_number(*this) || number <= 0) reject("a number above 0");
  return number;
}

double Value::not_negative() const {
  if (!is_number(*this) || number < 0) reject("a number, 0 or more");
  return number;
}

double Value::fraction() const {
  if (!is_number(*this) || number < 0 || number >= 1) reject("a number from 0 to below 1");
  return number;
}

int64_t Value::bytes() const {
  if (kind == Kind::integer && whole >= mebibyte) return whole;  // a smaller number surely lacks its unit
  const auto parsed = parse_bytes(spelling);
  if (!parsed) reject("a size such as \"12GiB\"");
  return *parsed;
}

std::optional<bool> Value::boolean_or_auto() const { return is("auto") ? std::nullopt : std::optional(boolean()); }

std::optional<int64_t> parse_bytes(const std::string& text) {
  static const std::map<std::string, double> units{{"B", 1},    {"KiB", kibibyte}, {"MiB", mebibyte}, {"GiB", gibibyte},
                                                   {"kB", 1e3}, {"MB", 1e6},       {"GB", 1e9}};
  std::istringstream words(text);
  double amount = 0;
  std::string unit;
  std::string rest;
  if (!(words >> amount >> unit) || words >> rest || !units.contains(unit) || amount <= 0 ||
      amount * units.at(unit) > 0x1p60) {
    return std::nullopt;
  }
  return std::llround(amount * units.at(unit));
}

std::vector<Value> Value::list() const { return kind == Kind::list ? items : std::vector{*this}; }

}  // namespace pptrain
