#pragma once

// LoRA adapters in PEFT's format.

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
  std::vector<std::string> targets;  ///< in the model's order
  bool rslora = false;
  bool dora = false;
  int first_layer = 0;
  int last_layer = INT32_MAX;

  float scale() const { return static_cast<float>(alpha / (rslora ? std::sqrt(rank) : rank)); }
  /// Ranks are stored rounded up, for aligned matmuls. The extra weights are zero, and so are their gradients.
  int64_t stored_rank() const { return round_up(rank, 8); }
  bool covers(int layer) const { return layer >= first_layer && layer <= last_layer; }
  bool adapts(const TensorSpec& tensor) const {
    return tensor.projection && covers(tensor.layer) && std::ranges::count(targets, tensor.projection->target) > 0;
  }
  bool has_form_of(const AdapterSpec& other) const {
    return rank == other.rank && scale() == other.scale() && targets == other.targets && dora == other.dora &&
           first_layer == other.first_layer && last_layer == other.last_layer;
  }
};

/// An adapter computes B x A x input. DoRA adds a magnitude for each output.
enum class LoraPart : uint8_t { a, b, magnitudes };

struct AdapterTensor {
  MatrixShape shape;
  int layer = 0;
  LoraPart part = LoraPart::a;
};

std::string adapter_tensor_name(const TensorSpec& weight, LoraPart part);
/// There are none unless `weight` is adapted.
std::vector<AdapterTensor> adapter_tensors_of(const TensorSpec& weight, const AdapterSpec& adapter);
std::vector<AdapterTensor> adapter_tensors(const ModelSpec& model, const AdapterSpec& adapter);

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
