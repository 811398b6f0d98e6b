#include "pptrain/backend/layout.hpp"

#include <numeric>

namespace pptrain {

std::vector<int> ranks_by_host(const std::vector<std::string>& hosts) {
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return std::ranges::find(hosts, hosts[rank]); });
  return ranks;
}

std::vector<int> Layout::layers_of(int stage) const {
  std::vector<int> layers;
  for (const LayerRange& range : ranges) {
    for (int layer = range.first; range.stage == stage && layer < range.first + range.count; ++layer)
      layers.push_back(layer);
  }
  return layers;
}

}  // namespace pptrain
