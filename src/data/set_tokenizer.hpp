#pragma once

#include "example_file.hpp"
#include "record_encoder.hpp"

namespace pptrain {

/// Streams a set's files into `writer`, on all cores. Of several bad records, the first is refused.
SetReport tokenize_set(const std::vector<fs::path>& files, const EncoderSetup& setup, int64_t max_length,
                       ExampleWriter& writer);

}  // namespace pptrain
