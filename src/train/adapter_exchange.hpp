#pragma once

// The adapter's files are on rank 0, and its tensors on the stages.

#include "pptrain/config/config.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {

/// The adapter that a run starts from: lora.init_from, or a new one.
class StartingAdapter {
 public:
  StartingAdapter(const World& world, const Config& config, const ModelSpec& model);

  const AdapterSpec& spec() const { return spec_; }
  void write_to(const Stage& stage, Backend& backend, const Layout& layout) const;

 private:
  const World& world_;
  const Config& config_;
  ModelSpec model_;
  std::optional<AdapterReader> stored_;
  AdapterSpec spec_;
};

/// Rank 0 gets each tensor from the first replica, and the other ranks get nothing.
std::vector<float> gather_tensor(const World& world, const Stage& stage, Backend& backend, const Layout& layout,
                                 const AdapterTensor& tensor);

}  // namespace pptrain
