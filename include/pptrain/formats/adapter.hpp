#pragma once

// LoRA adapters in PEFT's format.

#include <bitset>
#include <cmath>
#include <functional>

#include "pptrain/formats/model_files.hpp"
#include "pptrain/formats/model_spec.hpp"
#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

struct AdapterSpec {
  int rank = 0;
  double alpha = 0;
  double dropout = 0;
  std::bitset<16> targets;  ///< by position in ModelSpec::projections()

  bool rslora = false;
  bool dora = false;
  int first_layer = 0;
  int last_layer = INT32_MAX;

  float scale() const { return static_cast<float>(alpha / (rslora ? std::sqrt(rank) : rank)); }
  bool covers(int layer) const { return layer >= first_layer && layer <= last_layer; }
};

/// An adapter computes B x A x input. DoRA adds a magnitude for each output.
enum class LoraFactor : uint8_t { a, b, magnitudes };

struct AdapterTensor {
  MatrixShape shape;
  int layer = 0;
  size_t projection = 0;
  LoraFactor factor = LoraFactor::a;
};

std::vector<std::string_view> target_names(const ModelSpec& model, const AdapterSpec& adapter);
std::string adapter_tensor_name(const ModelSpec& model, const Projection& projection, int layer, LoraFactor factor);
std::vector<AdapterTensor> adapter_tensors(const ModelSpec& model, const AdapterSpec& adapter);

/// Of one projection, by its position. There are none unless it is adapted.
std::vector<AdapterTensor> adapter_tensors_of(const ModelSpec& model, const AdapterSpec& adapter, int layer,
                                              size_t projection);
/// For commands that use a run's result.
void require_adapter(const fs::path& folder);

class AdapterReader {
 public:
  AdapterReader(const fs::path& folder, const ModelSpec& model);

  const AdapterSpec& spec() const { return spec_; }
  std::vector<float> read(const AdapterTensor& tensor) const { return stored(tensor).read_floats(); }

 private:
  StoredMatrix stored(const AdapterTensor& tensor) const;

  AdapterSpec spec_;
  SafetensorsReader weights_;
};

/// Writes the adapter one tensor at a time, with the model's tokenizer. `folder` appears whole or not at all. If it
/// holds this run's adapter of another step, that is replaced at one stroke; one of this step is left alone.
/// `chat_template` replaces the model's.
void write_adapter(const fs::path& folder, ModelFiles& base, const std::optional<std::string>& chat_template,
                   const ModelSpec& model, const AdapterSpec& adapter, int64_t step,
                   const std::function<std::vector<float>(const AdapterTensor&)>& values_of);
}  // namespace pptrain
