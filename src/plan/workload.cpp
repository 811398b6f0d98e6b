#include <algorithm>

#include "pptrain/data/dataset.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

Workload workload_of(const Dataset& data, int64_t step_tokens, int64_t max_length) {
  const int64_t tokens = data.train.token_count();
  return {std::min(max_length, std::max(data.train.longest(), data.eval.longest())),
          divide_up(tokens, data.train.size() * (data.has_pairs() ? 2 : 1)), step_tokens,
          static_cast<double>(data.train.targets_in(0, data.train.size())) / static_cast<double>(tokens)};
}

}  // namespace pptrain
