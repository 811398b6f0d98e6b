#pragma once

#include "pptrain/architecture/weight_source.hpp"

namespace pptrain {

/// Weights of any name and shape, as fast as memory gives them. Speed does not depend on what a model has learnt.
class RandomWeights final : public WeightSource {
 public:
  /// Weights that `table` has in MXFP4 come in that format.
  explicit RandomWeights(DType type, const TensorTable* table = nullptr);

  bool has(const std::string& name) const override;
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns) override;

 private:
  bool is_in_mxfp4(const std::string& name) const;

  DType type_;
  const TensorTable* table_;
  std::vector<std::byte> pool_;
};

}  // namespace pptrain
