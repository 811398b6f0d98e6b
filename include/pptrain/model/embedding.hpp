#pragma once

#include "pptrain/architecture/model_weights.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// The frozen look-up. It stays in host memory, in the checkpoint's type.
class Embedding {
 public:
  Embedding(WeightSource& source, const ModelSpec& spec);

  void look_up(Backend& backend, std::span<const int32_t> tokens, const Tensor& output);

 private:
  float scale_;
  StoredMatrix stored_;
  std::vector<std::byte> table_;
  std::vector<std::byte> rows_;
};

/// `name` is the embedding's or the head's. A model that ties them may store only the other.
const std::string& stored_name(const std::string& name, const WeightSource& source, const ModelSpec& spec);

}  // namespace pptrain
