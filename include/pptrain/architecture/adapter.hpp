#pragma once

// LoRA adapters in PEFT's format.

#include <bitset>
#include <cmath>
#include <functional>

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/formats/safetensors.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

inline constexpr const char* adapter_config_name = "adapter_config.json";
inline constexpr const char* adapter_weights_name = "adapter_model.safetensors";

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
  bool has_form_of(const AdapterSpec& other) const {
    return rank == other.rank && scale() == other.scale() && targets == other.targets && dora == other.dora &&
           first_layer == other.first_layer && last_layer == other.last_layer;
  }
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
std::string adapter_config_text(const ModelFiles& base, const ModelSpec& model, const AdapterSpec& adapter);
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

}  // namespace pptrain
