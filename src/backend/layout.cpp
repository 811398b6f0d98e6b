#include "pptrain/backend/layout.hpp"

#include <numeric>

namespace pptrain {

std::vector<int> ranks_by_host(const std::vector<std::string>& hosts) {
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return std::ranges::find(hosts, hosts[rank]); });
  return ranks;
}

}  // namespace pptrain
