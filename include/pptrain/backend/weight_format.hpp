#pragma once

// How frozen weights are stored. Every switch on the format lists all of them, so that a new one fails to compile
// wherever it is not handled.

#include <cstdint>
#include <string_view>

#include "pptrain/base/expect.hpp"

namespace pptrain {

enum class Quantization : uint8_t {
  nf4,
  int8,
  none,
  /// Only for experts that a checkpoint has in it, and nothing is ever quantized to it. The device holds the
  /// checkpoint's own bytes, as u8: [outputs, inputs / 2] of codes and [outputs, inputs / 32] of scales (mxfp4.hpp).
  mxfp4,
};

/// As model.quantization spells it.
std::string_view name_of(Quantization format);
/// Refuses an unknown name.
Quantization quantization_named(std::string_view name);

/// Quantized weights have a scale for each block of this many, which is its absmax. MXFP4 has two.
inline constexpr int block_size = 64;
constexpr int weights_per_scale(Quantization format) {
  return format == Quantization::mxfp4 ? block_size / 2 : block_size;
}

/// Ends a switch over the quantized formats.
[[noreturn]] inline void expect_quantized() { broken_promise("a quantized format"); }

/// The weights that one element of FrozenMatrix::values holds.
inline int weights_per_element(Quantization format) {
  switch (format) {
    case Quantization::nf4:
    case Quantization::mxfp4:
      return 2;
    case Quantization::int8:
    case Quantization::none:
      return 1;
  }
  broken_promise("a known format");
}

}  // namespace pptrain
