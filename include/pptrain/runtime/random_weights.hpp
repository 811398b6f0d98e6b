#pragma once

#include "pptrain/architecture/weight_source.hpp"

namespace pptrain {

/// Weights of any name and shape, as fast as memory gives them. Speed does not depend on what a model has learnt.
class RandomWeights final : public WeightSource {
 public:
  explicit RandomWeights(DType type);

  bool has(const std::string& name) const override { return name.ends_with(".weight"); }
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns) override;

 private:
  DType type_;
  std::vector<std::byte> pool_;
};

}  // namespace pptrain
