#pragma once

#include "pptrain/architecture/weight_source.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// The frozen look-up. It stays in host memory, in the checkpoint's type.
class Embedding {
 public:
  Embedding(WeightSource& source, const ModelSpec& spec);

  static int64_t host_bytes(const ModelSpec& spec) {
    return int64_t{spec.vocabulary} * spec.hidden * size_of(spec.stored_type);
  }
  void look_up(Backend& backend, std::span<const int32_t> tokens, const Tensor& output);

 private:
  float scale_;
  StoredMatrix stored_;
  std::vector<std::byte> table_;
  std::vector<std::byte> rows_;
};

}  // namespace pptrain
