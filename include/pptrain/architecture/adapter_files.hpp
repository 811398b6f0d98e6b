#pragma once

// An adapter's folder, in PEFT's format.

#include "pptrain/architecture/adapter.hpp"
#include "pptrain/hub/model_files.hpp"

namespace pptrain {

inline constexpr const char* adapter_config_name = "adapter_config.json";
inline constexpr const char* adapter_weights_name = "adapter_model.safetensors";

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
