#pragma once

// An adapter's folder, in PEFT's format.

#include "pptrain/architecture/adapter.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

inline constexpr const char* adapter_config_name = "adapter_config.json";
inline constexpr const char* adapter_weights_name = "adapter_model.safetensors";

/// How an adapter's files hold the matrices of experts.
enum class ExpertsForm : uint8_t {
  fused,       ///< as AdapterTensor says, and as PEFT writes them
  per_expert,  ///< a linear layer for each expert's gate, up and down
};

/// Some rows of a fused tensor, in the order that AdapterTensor::to_device_order gives.
struct ExpertPiece {
  MatrixShape shape;
  int64_t first_row = 0;
};
/// The per-expert form of `tensor`, which adapts `weight`. Gate and up each have all of their expert's A.
std::vector<ExpertPiece> expert_pieces(const ModelSpec& model, const TensorSpec& weight, const AdapterTensor& tensor);

std::string adapter_config_text(const ModelFiles& base, const ModelSpec& model, const AdapterSpec& adapter,
                                ExpertsForm form = ExpertsForm::fused);
/// For commands that use a run's result.
void require_adapter(const fs::path& folder);

/// From the config of the adapter in `folder`. They may lie past the model's vocabulary, which then has to grow.
TokenLists read_trained_tokens(const fs::path& folder, const ModelSpec& model);

class AdapterReader {
 public:
  AdapterReader(const fs::path& folder, const ModelSpec& model);

  const AdapterSpec& spec() const { return spec_; }
  /// In the fused form, whichever the file has.
  std::vector<float> read(const AdapterTensor& tensor) const;

 private:
  /// One, unless the file has the per-expert form.
  std::vector<ExpertPiece> pieces_of(const ModelSpec& model, const TensorSpec& weight,
                                     const AdapterTensor& tensor) const;
  std::string stored_name(const std::string& name) const;
  StoredMatrix stored(const MatrixShape& shape) const;
  void check_shape(const AdapterTensor& tensor) const;
  void find_targets(const ModelSpec& model);

  AdapterSpec spec_;
  SafetensorsReader weights_;
  std::map<std::string, std::string> names_;                ///< the file's, by the table's
  std::map<std::string, std::vector<ExpertPiece>> pieces_;  ///< of each tensor that the file has per expert
};

}  // namespace pptrain
