#pragma once

// An adapter in the forms that other programs load.

#include "pptrain/config/config.hpp"

namespace pptrain {

struct MergeOptions {
  fs::path adapter;
  fs::path output;
  bool onto_dequantized = false;  ///< the values that the training saw, instead of the checkpoint's
  std::optional<DType> type;      ///< by default each tensor's own
};

/// Writes a Hugging Face checkpoint, which appears whole or not at all.
void merge_adapter(const ModelSettings& model, const MergeOptions& options);
/// For llama.cpp's --lora.
void export_gguf(const ModelSettings& model, const fs::path& adapter, const fs::path& output);

}  // namespace pptrain
