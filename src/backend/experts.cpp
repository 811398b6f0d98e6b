#include "pptrain/backend/experts.hpp"

#include <utility>

namespace pptrain {
namespace {

constexpr int64_t tile_fields = 4;
constexpr int64_t lists_of_rows = 5;

/// Each expert may end in a tile that is not full.
int64_t most_tiles(int64_t rows, int64_t experts) { return rows / Routing::tile_rows + experts; }

}  // namespace

int64_t Routing::size_for(int64_t tokens, int64_t chosen, int64_t experts) {
  return tile_fields * most_tiles(tokens * chosen, experts) + lists_of_rows * tokens * chosen + experts + 1;
}

Routing::Routing(const Tensor& token_choices, const Tensor& memory, int64_t experts) : choices(token_choices) {
  int64_t used = 0;
  const auto take = [&](int64_t rows, int64_t columns, DType type = DType::i32) {
    return memory.column_range(std::exchange(used, used + rows * columns), rows * columns)
        .reshaped(rows, columns, type);
  };
  tiles = take(most_tiles(rows(), experts), tile_fields);
  choice_weights = take(tokens(), choices.columns, DType::f32);
  choice_rows = take(tokens(), choices.columns);
  row_tokens = take(1, rows());
  row_experts = take(1, rows());
  row_weights = take(1, rows(), DType::f32);
  first_rows = take(1, experts + 1);
}

ExpertMatrices ExpertMatrices::range(int64_t first, int64_t count) const {
  FrozenMatrix part = stack.output_range(first * outputs(), count * outputs());
  if (const Tensor& all = stack.absmax_for(Direction::backward); !all.empty())
    part.absmax[static_cast<size_t>(Direction::backward)] = all.column_range(first * inputs(), count * inputs());
  return {part, count};
}

}  // namespace pptrain
