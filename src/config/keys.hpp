#pragma once

#include <span>

#include "pptrain/config/config.hpp"
#include "value.hpp"

namespace pptrain {

template <class Target>
struct Key {
  std::string_view name;
  std::string_view fallback;  ///< the default as TOML; empty if there is none
  std::string_view help;
  void (*read)(Target&, const Value&);
};

std::span<const Key<Config>> config_keys();
/// The keys of one [[data]] or [[eval_data]] table.
std::span<const Key<DataSource>> source_keys();

}  // namespace pptrain
