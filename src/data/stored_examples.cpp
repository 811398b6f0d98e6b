#include "pptrain/data/stored_examples.hpp"

#include <algorithm>
#include <numeric>

#include "example_file.hpp"
#include "pptrain/base/activity.hpp"

namespace pptrain {

void StoredExamples::add(const std::shared_ptr<const File>& file, const ExamplePlace& place) {
  if (parts_.empty() || parts_.back().file != file) parts_.push_back({file, 0});
  places_.push_back(place);
  parts_.back().end = size();
}

Examples StoredExamples::select(std::span<const int64_t> indices) const {
  Examples selected;
  for (const int64_t index : indices) {
    const Part& part = *std::ranges::upper_bound(parts_, index, {}, &Part::end);
    const Example example = read_example(*part.file, places_[index]);
    selected.add({example.tokens, example.labels, index});
    note_progress();
  }
  return selected;
}

Examples StoredExamples::range(int64_t begin, int64_t end) const {
  std::vector<int64_t> indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  return select(indices);
}

int64_t StoredExamples::targets_in(int64_t begin, int64_t end) const {
  int64_t count = 0;
  for (int64_t i = begin; i < end; ++i) count += places_[i].targets;
  return count;
}

}  // namespace pptrain
