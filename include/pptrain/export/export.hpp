#pragma once

// An adapter in the forms that other programs load.

#include "pptrain/config/adapter_choice.hpp"
#include "pptrain/config/config.hpp"

namespace pptrain {

struct MergeOptions {
  AdapterChoice adapter;
  fs::path output;
  bool onto_original = false;  ///< the checkpoint's values, instead of those that the training saw
  std::optional<DType> type;   ///< by default each tensor's own
};

/// Writes a Hugging Face checkpoint, which appears whole or not at all.
void merge_adapter(const ModelSettings& model, const MergeOptions& options);
/// For llama.cpp's --lora.
void export_gguf(const ModelSettings& model, const AdapterChoice& adapter, const fs::path& output);
/// A PEFT folder in which each expert has matrices of its own, as vLLM expects of most families.
void export_per_expert(const ModelSettings& model, const AdapterChoice& adapter, const fs::path& output);

}  // namespace pptrain
