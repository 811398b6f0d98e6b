#pragma once

#include "pptrain/backend/decoding.hpp"
#include "pptrain/data/micro_batch.hpp"
#include "pptrain/pipeline/continuation.hpp"

namespace pptrain {

/// The micro-batch of one pass of generation, and its lists on the device.
struct DecodedBatch {
  static constexpr int64_t list_count = 7;

  /// Uploads the lists into `memory`, which has room for `list_count` of the layout's token capacity. The sequences
  /// that are cached come last.
  DecodedBatch(std::span<const Continuation> sequences, const DrawSettings& draw_settings, const Layout& layout,
               Backend& backend, const Tensor& memory);

  MicroBatch packed;
  std::vector<int32_t> lengths;  ///< as in `rows`, for all of the micro-batch
  DecodedRows rows;
  DrawSettings settings;
  Tensor head_rows;  ///< the last rows, rounded up with -1
  Tensor draw_keys;
  Tensor drawn;
};

/// The kernels between the GEMMs take multiples of this. Only attention to prompts needs the device's larger one.
inline int64_t decoded_row_multiple(DeviceKind device) { return std::min<int64_t>(traits_of(device).row_multiple, 16); }

}  // namespace pptrain
