#pragma once

// A LoRA adapter's form and its tensors.

#include <cmath>
#include <functional>

#include "pptrain/architecture/model_spec.hpp"
#include "pptrain/formats/safetensors.hpp"

namespace pptrain {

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

/// PEFT's files and checkpoints have it in `shape`. The parameter store has it in device_shape(), where B's rows and
/// the magnitudes are in the order of the frozen weight's rows. For experts, both have A as [experts * rank, inputs],
/// expert after expert. Their B is [experts * outputs, rank] on the device, likewise, and [outputs, rank * experts] in
/// files, where expert e owns columns e, e + experts and so on.
struct AdapterTensor {
  MatrixShape shape;
  int layer = 0;
  LoraPart part = LoraPart::a;
  int experts = 0;
  RowOrder order{};

  MatrixShape device_shape() const;
  std::vector<float> to_device_order(std::vector<float> values) const;
  std::vector<float> to_file_order(std::vector<float> values) const;
};

std::string adapter_tensor_name(const TensorSpec& weight, LoraPart part);
/// There are none unless `weight` is adapted.
std::vector<AdapterTensor> adapter_tensors_of(const TensorSpec& weight, const AdapterSpec& adapter);
std::vector<AdapterTensor> adapter_tensors(const ModelSpec& model, const AdapterSpec& adapter);

}  // namespace pptrain
