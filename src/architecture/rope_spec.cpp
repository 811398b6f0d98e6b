#include <algorithm>
#include <numbers>

#include "config_fields.hpp"

namespace pptrain {
namespace {

/// Each frequency keeps the share `kept(pair)` of its value, and is divided by `factor` for the rest.
template <class Kept>
void stretch(RopeSpec& rope, double factor, const Kept& kept) {
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    double& frequency = rope.frequencies[pair];
    frequency = std::lerp(frequency / factor, frequency, std::clamp<double>(kept(pair), 0, 1));
  }
}

double original_length(const Json& settings, const Json& config) {
  constexpr const char* name = "original_max_position_embeddings";
  if (!field(config, name).is_null()) return positive_field(config, name);
  return field(settings, name).is_null() ? positive_field(config, "max_position_embeddings")
                                         : positive_field(settings, name);
}

double factor_of(const Json& settings, const Json& config) {
  if (!field(settings, "factor").is_null()) return positive_field(settings, "factor");
  return positive_field(config, "max_position_embeddings") / original_length(settings, config);
}

/// Slow waves are stretched by the whole factor, fast ones not at all, and those between in part.
void apply_llama3(RopeSpec& rope, const Json& settings, const Json& config) {
  const double low = positive_field(settings, "low_freq_factor");
  const double high = positive_field(settings, "high_freq_factor");
  const double length = original_length(settings, config);
  stretch(rope, positive_field(settings, "factor"), [&](size_t pair) {
    const double turns = length * rope.frequencies[pair] / (2 * std::numbers::pi);
    return turns >= high ? 1 : (turns - low) / std::max(high - low, 1e-9);
  });
}

/// The same idea, with a ramp over the pairs' numbers, and larger scores.
void apply_yarn(RopeSpec& rope, double theta, const Json& settings, const Json& config) {
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(original_length(settings, config) / (2 * std::numbers::pi * turns)) / std::log(theta);
  };
  const double fast = pair_with(positive_field(settings, "beta_fast", 32));
  const double slow = pair_with(positive_field(settings, "beta_slow", 1));
  const bool truncates = field_or(settings, "truncate", true);
  const double first = std::max(truncates ? std::floor(fast) : fast, 0.0);
  const double last = std::min(truncates ? std::ceil(slow) : slow, 2 * pairs - 1);
  const double factor = factor_of(settings, config);
  stretch(rope, factor, [&](size_t pair) {
    return 1 - (static_cast<double>(pair) - first) / (last == first ? 0.001 : last - first);
  });
  const auto growth = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const auto is_set = [&](const char* name) { return !field(settings, name).is_null() && settings.at(name) != 0; };
  const bool weighted = is_set("mscale") && is_set("mscale_all_dim");
  const double usual =
      weighted ? growth(positive_field(settings, "mscale")) / growth(positive_field(settings, "mscale_all_dim"))
               : growth(1);
  rope.amplitude = positive_field(settings, "attention_factor", usual);
}

void apply_longrope(RopeSpec& rope, const Json& settings, const Json& config) {
  const auto divided_by = [&](const char* name) {
    std::vector<double> values = settings.at(name);
    if (values.size() != rope.frequencies.size() || std::ranges::min(values) <= 0) {
      refuse("{} must have {} numbers above 0", name, rope.frequencies.size());
    }
    std::ranges::transform(rope.frequencies, values, values.begin(), std::divides());
    return values;
  };
  const double length = original_length(settings, config);
  rope.long_frequencies = divided_by("long_factor");
  rope.frequencies = divided_by("short_factor");
  rope.short_length = std::llround(length);
  const double growth = std::log(std::max(factor_of(settings, config), 1.0)) / std::log(length);
  rope.amplitude = positive_field(settings, "attention_factor", std::sqrt(1 + growth));
}

/// The RoPE of a whole head, of which only the fastest pairs turn.
RopeSpec proportional_rope(double theta, int head_size, int rotated_columns, const Json& settings) {
  RopeSpec rope = plain_rope(theta, head_size);
  std::fill(rope.frequencies.begin() + rotated_columns / 2, rope.frequencies.end(), 0);
  stretch(rope, positive_field(settings, "factor", 1), [](size_t) { return 0; });
  return rope;
}

}  // namespace

RopeSpec plain_rope(double theta, int rotated_columns) {
  RopeSpec rope;
  for (int column = 0; column < rotated_columns; column += 2)
    rope.frequencies.push_back(std::pow(theta, -static_cast<double>(column) / rotated_columns));
  return rope;
}

const Json& rope_settings(const Json& config) {
  return field(config, field(config, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
}

RopeSpec read_rope(const Json& settings, const Json& config, int head_size) {
  const double theta = positive_field(settings, "rope_theta", positive_field(config, "rope_theta", 10000));
  const double share =
      positive_field(settings, "partial_rotary_factor", positive_field(config, "partial_rotary_factor", 1));
  const auto rotated = static_cast<int>(head_size * std::min(share, 1.0));
  if (rotated == 0 || rotated % 2 != 0)
    refuse("RoPE would rotate {} columns of a head, but needs an even number", rotated);
  const auto type = field_or(settings, "rope_type", field_or<std::string>(settings, "type", "default"));
  if (type == "proportional" && head_size % 2 == 0) return proportional_rope(theta, head_size, rotated, settings);
  RopeSpec rope = plain_rope(theta, rotated);
  // Early versions of Phi-3 had two other names for LongRoPE.
  if (type == "longrope" || type == "su" || (type == "yarn" && settings.contains("long_factor"))) {
    apply_longrope(rope, settings, config);
  } else if (type == "llama3") {
    apply_llama3(rope, settings, config);
  } else if (type == "yarn") {
    apply_yarn(rope, theta, settings, config);
  } else if (type == "linear") {
    stretch(rope, positive_field(settings, "factor"), [](size_t) { return 0; });
  } else if (type != "default") {
    refuse(R"(the RoPE type is "{}", and pptrain supports default, linear, llama3, yarn, longrope and proportional. )"
           "Choose another model",
           type);
  } else if (settings.contains("factor")) {
    refuse("the RoPE settings have a factor but no type of scaling. Add rope_type");
  }
  return rope;
}

}  // namespace pptrain
