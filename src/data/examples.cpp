#include "pptrain/data/examples.hpp"

#include <algorithm>

#include "pptrain/base/numbers.hpp"

namespace pptrain {

int64_t ExampleView::targets() const {
  return labels.empty() ? 0 : std::ranges::count_if(labels.subspan(1), [](int32_t label) { return label >= 0; });
}

std::vector<ExampleView> halves_of(const ExampleView& example) {
  const int64_t cut = std::ranges::find(example.labels, rejected_label) - example.labels.begin();
  if (cut == example.length()) return {example};
  return {{example.tokens.first(cut), example.labels.first(cut), 2 * example.id},
          {example.tokens.subspan(cut), example.labels.subspan(cut), 2 * example.id + 1}};
}

ExampleView Examples::operator[](int64_t index) const {
  const int64_t begin = index == 0 ? 0 : ends[index - 1];
  const int64_t length = ends[index] - begin;
  return {std::span(tokens).subspan(begin, length), std::span(labels).subspan(begin, length), ids[index]};
}

void Examples::add(const ExampleView& example) {
  tokens.insert(tokens.end(), example.tokens.begin(), example.tokens.end());
  labels.insert(labels.end(), example.labels.begin(), example.labels.end());
  ends.push_back(std::ssize(tokens));
  ids.push_back(example.id);
}

Examples Examples::select(std::span<const int64_t> indices) const {
  Examples selected;
  for (const int64_t index : indices) selected.add((*this)[index]);
  return selected;
}

int64_t Examples::targets() const {
  int64_t count = 0;
  for (int64_t i = 0; i < size(); ++i) count += (*this)[i].targets();
  return count;
}

int64_t ExampleSource::longest() const {
  int64_t most = 0;
  for (int64_t i = 0; i < size(); ++i) most = std::max(most, length_of(i));
  return most;
}

int64_t ExampleSource::tokens_in(int64_t begin, int64_t end) const {
  int64_t count = 0;
  for (int64_t i = begin; i < end; ++i) count += length_of(i);
  return count;
}

}  // namespace pptrain
