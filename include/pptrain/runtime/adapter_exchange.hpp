#pragma once

// The adapter's files are on rank 0, and its tensors on the stages. All ranks make each of these calls.

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/formats/checkpoint.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {

struct AdapterExchange {
  const World& world;
  Stage& stage;
  Backend& backend;
  const Layout& layout;
  std::vector<AdapterTensor> tensors;

  /// `values_of` runs on rank 0.
  void scatter(StatePart part, const std::function<std::vector<float>(const AdapterTensor&)>& values_of) const;
  /// `take` runs on rank 0, with the first replica's values.
  void gather(StatePart part, const std::function<void(std::vector<float>)>& take) const;
  /// Writes the initial values of a new adapter.
  void initialize(uint64_t seed) const;
};

/// The adapter that a run starts from: lora.init_from, or a new one.
class StartingAdapter {
 public:
  StartingAdapter(const World& world, const Config& config, const ModelSpec& model);

  const AdapterSpec& spec() const { return spec_; }
  /// For rank 0 alone.
  Identity identity() const;
  void write_to(const AdapterExchange& exchange) const;

 private:
  const Config& config_;
  ModelSpec model_;
  std::optional<AdapterReader> stored_;
  AdapterSpec spec_;
};

}  // namespace pptrain
