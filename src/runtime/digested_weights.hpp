#pragma once

#include "pptrain/architecture/weight_source.hpp"
#include "pptrain/base/digest.hpp"
#include "pptrain/comm/world.hpp"
#include "pptrain/formats/checkpoint.hpp"

namespace pptrain {

/// Notes the digest of each tensor while it is loaded, so that the weights are read only once.
class DigestedWeights final : public WeightSource {
 public:
  explicit DigestedWeights(WeightSource& source) : source_(source) {}

  bool has(const std::string& name) const override { return source_.has(name); }
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t columns) override;
  /// Of all ranks, which call it together. Refuses ranks that disagree.
  Identity gather(const World& world) const;

 private:
  WeightSource& source_;
  std::map<std::string, Digest> digests_;
};

}  // namespace pptrain
