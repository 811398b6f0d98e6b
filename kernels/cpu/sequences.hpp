#pragma once

#include <algorithm>
#include <vector>

#include "pptrain/backend/tensor.hpp"

namespace pptrain::cpu {

struct Sequence {
  int64_t first;
  int64_t length;
};

/// Longest first, so that the threads end together.
inline std::vector<Sequence> sequences_of(const Tensor& positions) {
  std::vector<Sequence> sequences;
  for (int64_t token = 0; token < positions.columns; ++token) {
    if (token == 0 || positions.row<int32_t>()[token] == 0) sequences.push_back({token, 0});
    ++sequences.back().length;
  }
  std::ranges::stable_sort(sequences, std::greater(), &Sequence::length);
  return sequences;
}

/// Calls `body` for every sequence and head.
template <class Body>
void for_each_head(const Tensor& positions, int heads, const Body& body) {
  const std::vector<Sequence> sequences = sequences_of(positions);
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < std::ssize(sequences) * heads; ++task) body(sequences[task / heads], task % heads);
}

}  // namespace pptrain::cpu
