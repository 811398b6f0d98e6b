#include "pptrain/model/model_setup.hpp"

namespace pptrain {

void ModelSetup::add_to_sweep(const AdapterSpec& more) {
  if (sweep.empty()) adapter = more;
  sweep.push_back(more);
  adapter.rank = std::max(adapter.rank, more.rank);
  adapter.dropout = std::max(adapter.dropout, more.dropout);
  adapter.dora = adapter.dora || more.dora;
  adapter.first_layer = std::min(adapter.first_layer, more.first_layer);
  adapter.last_layer = std::max(adapter.last_layer, more.last_layer);
  for (const std::string& target : more.targets) {
    if (std::ranges::count(adapter.targets, target) == 0) adapter.targets.push_back(target);
  }
  if (adapter.tokens_in(TokenTable::embedding).empty()) adapter.tokens = more.tokens;
}

std::vector<int> ModelSetup::representatives() const {
  using Likeness = std::tuple<int, std::vector<Quantization>, int, bool, std::vector<std::array<bool, 3>>>;
  std::map<Likeness, int> firsts;
  std::vector<int> found;
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    std::vector<Quantization> formats;
    for (const TensorSpec& tensor : spec.tensors.of_layer(layer)) formats.push_back(tensor.format);
    // Layers before the first adapted one have no backward pass, and that one has a shorter one.
    const int beside_first_adapted = std::clamp(layer - adapter.lowest_trained_layer(), -1, 1);
    std::vector<std::array<bool, 3>> trained;
    for (const AdapterSpec& own : adapters()) {
      trained.push_back({own.covers(layer), layer == 0 && !own.tokens_in(TokenTable::embedding).empty(),
                         layer + 1 == spec.layer_count() && !own.tokens_in(TokenTable::head).empty()});
    }
    const Likeness likeness{spec.kind_of_layer[layer], formats, beside_first_adapted, adapter.covers(layer), trained};
    found.push_back(firsts.emplace(likeness, layer).first->second);
  }
  return found;
}

}  // namespace pptrain
