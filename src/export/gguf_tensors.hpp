#pragma once

// An adapter's tensors as llama.cpp has them: named after its weights, and in the order of their rows and columns.

#include "pptrain/architecture/adapter_files.hpp"

namespace pptrain {

struct GgufTensor {
  std::string name;
  std::vector<int64_t> sizes;  ///< the fastest dimension first
  std::function<std::vector<float>()> values;
};

/// Both arguments must outlive the result.
std::vector<GgufTensor> gguf_tensors(const ModelSpec& spec, const AdapterReader& adapter);

}  // namespace pptrain
