#pragma once

// Weights that bitsandbytes has stored in NF4. Their codes are laid out like ours.

#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

/// The bytes of the tensor that has the weight's name and this ending.
using QuantizedParts = std::function<StoredMatrix(const std::string& ending)>;

inline constexpr std::array quantized_endings{".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map",
                                              ".quant_state.bitsandbytes__nf4"};

/// As [rows, bytes of a row].
StoredMatrix quantized_codes(const std::string& name, const QuantizedParts& parts, int64_t rows, int64_t columns);
/// As [rows, blocks of a row] in f32, also where they were quantized themselves.
StoredMatrix quantized_scales(const std::string& name, const QuantizedParts& parts, int64_t rows, int64_t columns);

}  // namespace pptrain
