#pragma once

// What must hold for any input to our parsers: it is read or refused, and what is read is sound. Any other exception
// is a fault. The unit tests run these on seeded mutations, and tools/fuzz runs them under libFuzzer.

#include <string>
#include <vector>

namespace pptrain::testing {

struct Target {
  std::string_view name;
  /// Returns whether the input was accepted.
  bool (*check)(std::string_view input);
  /// Inputs that are accepted.
  std::vector<std::string> (*seeds)();
};

Target tokenizer_target();
Target records_target();
Target safetensors_target();
Target checkpoint_target();

inline std::vector<Target> all_targets() {
  return {tokenizer_target(), records_target(), safetensors_target(), checkpoint_target()};
}

}  // namespace pptrain::testing
