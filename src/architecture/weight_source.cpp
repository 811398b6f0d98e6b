#include "pptrain/architecture/weight_source.hpp"

#include "pptrain/architecture/stored_views.hpp"

namespace pptrain {

StoredMatrix WeightSource::stored(const TensorSpec& tensor, const ModelSpec& spec) {
  if (tensor.name != tensor_names::embedding && tensor.name != tensor_names::head)
    return matrix(tensor.name, tensor.rows, tensor.columns);
  const std::string& other = tensor.name == tensor_names::head ? tensor_names::embedding : tensor_names::head;
  const std::string& name = spec.tied_embeddings && !has(tensor.name) ? other : tensor.name;
  return with_mean_rows(matrix(name, tensor.rows, tensor.columns), spec.vocabulary);
}

std::optional<PackedWeight> WeightSource::packed(const TensorSpec& tensor) {
  const std::string scales = tensor_names::scales_of(tensor.name);
  if (!has(scales)) return std::nullopt;
  return PackedWeight{matrix(tensor.name, tensor.rows, tensor.columns / 2),
                      matrix(scales, tensor.rows, tensor.columns / weights_per_scale(tensor.format))};
}

}  // namespace pptrain
