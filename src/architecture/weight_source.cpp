#include "pptrain/architecture/weight_source.hpp"

namespace pptrain {

StoredMatrix WeightSource::stored(const TensorSpec& tensor, const ModelSpec& spec) {
  const bool is_tied =
      spec.tied_embeddings && (tensor.name == tensor_names::embedding || tensor.name == tensor_names::head);
  if (!is_tied || has(tensor.name)) return matrix(tensor.name, tensor.rows, tensor.columns);
  return matrix(tensor.name == tensor_names::head ? tensor_names::embedding : tensor_names::head, tensor.rows,
                tensor.columns);
}

std::optional<PackedWeight> WeightSource::packed(const TensorSpec& tensor) {
  const std::string scales = tensor_names::scales_of(tensor.name);
  if (!has(scales)) return std::nullopt;
  return PackedWeight{matrix(tensor.name, tensor.rows, tensor.columns / 2),
                      matrix(scales, tensor.rows, tensor.columns / weights_per_scale(tensor.format))};
}

}  // namespace pptrain
