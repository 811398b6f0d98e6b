#pragma once

// Readers of config.json's fields, which refuse a value that makes no sense.

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/base/json.hpp"

namespace pptrain {

inline int size_field(const Json& config, const char* name, int most, std::optional<int> fallback = {}) {
  const Json& value = field(config, name);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number_integer() || value < 1 || value > most) {
    refuse("{} is {}, but must be a whole number from 1 to {}", name, value.dump(), most);
  }
  return value;
}

/// Like size_field, but it may be 0.
inline int count_field(const Json& config, const char* name, int most, int fallback) {
  return field(config, name) == 0 ? 0 : size_field(config, name, most, fallback);
}

inline double positive_field(const Json& config, const char* name, std::optional<double> fallback = {}) {
  const Json& value = field(config, name);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value <= 0) refuse("{} is {}, but must be a number above 0", name, value.dump());
  return value;
}

inline float float_field(const Json& config, const char* name, double fallback) {
  return static_cast<float>(positive_field(config, name, fallback));
}

/// Refuses a setting that would change the model's arithmetic.
inline void require_default(const Json& config, const char* name, const Json& supported) {
  const Json& value = field(config, name);
  if (!value.is_null() && value != supported) {
    refuse("{} is {}, and pptrain supports only {}. Choose another model", name, value.dump(), supported.dump());
  }
}

/// The RoPE settings, from either layout. Where both stand, transformers takes the old one.
const Json& rope_settings(const Json& config);
/// What `settings` lacks is taken from the top level of `config`.
RopeSpec read_rope(const Json& settings, const Json& config, int head_size);

}  // namespace pptrain
