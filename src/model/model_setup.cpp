#include "pptrain/model/model_setup.hpp"

namespace pptrain {

std::vector<int> ModelSetup::representatives() const {
  using Likeness = std::tuple<int, std::vector<Quantization>, bool, int, bool, bool>;
  std::map<Likeness, int> firsts;
  std::vector<int> found;
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    std::vector<Quantization> formats;
    for (const TensorSpec& tensor : spec.tensors.of_layer(layer)) formats.push_back(tensor.format);
    // Layers before the first adapted one have no backward pass, and that one has a shorter one.
    const int beside_first_adapted = std::clamp(layer - adapter.lowest_trained_layer(), -1, 1);
    const bool has_embedding_rows = layer == 0 && !adapter.tokens_in(TokenTable::embedding).empty();
    const bool has_head_rows = layer + 1 == spec.layer_count() && !adapter.tokens_in(TokenTable::head).empty();
    const Likeness likeness{spec.kind_of_layer[layer], formats,      adapter.covers(layer), beside_first_adapted,
                            has_embedding_rows,        has_head_rows};
    found.push_back(firsts.emplace(likeness, layer).first->second);
  }
  return found;
}

}  // namespace pptrain
