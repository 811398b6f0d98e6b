#include "pptrain/model/setup.hpp"

#include <algorithm>

#include "pptrain/model/rope.hpp"

namespace pptrain {
namespace {

Projection last_of(const ModelSpec& spec, Product product) {
  const std::vector<Projection> projections = spec.projections();
  return *std::find_if(projections.rbegin(), projections.rend(), [&](const auto& p) { return p.product == product; });
}

template <class Size>
int64_t largest(const Size& size_of_product) {
  int64_t most = 0;
  for (const Product product : all_products) most = std::max<int64_t>(most, size_of_product(product));
  return most;
}

int64_t expansion_count(const Placement& place, int64_t wanted_bytes) {
  const ModelSetup& model = place.model;
  if (model.quantization == Quantization::none && !model.adapter.dora) return 0;
  const int64_t whole = largest([&](Product p) { return model.inputs(p) * model.outputs(p); });
  const int64_t thinnest = block_size * largest([&](Product p) { return std::max(model.inputs(p), model.outputs(p)); });
  return std::max(thinnest, std::min(whole, wanted_bytes / size_of(place.precision)));
}

}  // namespace

std::vector<Projection> ModelSetup::adapted(Product product) const {
  const std::vector<Projection> projections = spec.projections();
  std::vector<Projection> chosen;
  for (size_t i = 0; i < projections.size(); ++i) {
    if (adapter.targets[i] && projections[i].product == product) chosen.push_back(projections[i]);
  }
  return chosen;
}

int64_t ModelSetup::inputs(Product product) const { return last_of(spec, product).inputs; }

int64_t ModelSetup::outputs(Product product) const {
  const Projection last = last_of(spec, product);
  return last.first_output + last.outputs;
}

int64_t ModelSetup::frozen_per_layer() const {
  int64_t count = 0;
  for (const Product product : all_products) count += inputs(product) * outputs(product);
  return count;
}

std::pair<int64_t, int64_t> ModelSetup::trained_by_rate() const {
  std::pair<int64_t, int64_t> counts;
  for (const Product product : all_products) {
    for (const Projection& projection : adapted(product)) {
      counts.first += stored_rank() * projection.inputs;
      counts.second += (stored_rank() + (adapter.dora ? 1 : 0)) * projection.outputs;
    }
  }
  return counts;
}

Scratch::Scratch(const Placement& place, int64_t dequantized_bytes) {
  const ModelSetup& model = place.model;
  const HeadShape& heads = model.spec.heads;
  const int64_t most_adapted = largest([&](Product p) { return model.adapted(p).size(); });
  const int64_t largest_input =
      largest([&](Product p) { return model.adapted(p).empty() ? 0 : place.tokens_in(p) * model.inputs(p); });
  product.dequantized =
      place.arena.take(Purpose::scratch, place.precision, 1, expansion_count(place, dequantized_bytes));
  if (place.int8_matmul) {
    const int64_t widest =
        largest([&](Product p) { return place.tokens_in(p) * std::max(model.inputs(p), model.outputs(p)); });
    const auto room = [&](int64_t rows, int64_t columns) {
      return QuantizedInput{{},
                            place.arena.take(Purpose::scratch, DType::i8, rows, columns),
                            place.arena.take(Purpose::scratch, DType::f32, 1, place.tokens)};
    };
    product.accumulators = place.arena.take(Purpose::scratch, DType::i32, 1, widest);
    quantized = room(1, widest);
    residual_gradient = room(place.tokens, model.spec.hidden);
  }
  branch = place.per_token(Purpose::scratch, std::max<int64_t>(model.spec.hidden, heads.query_width()));
  qkv_gradient = place.per_token(Purpose::scratch, heads.qkv_width());
  attention = place.arena.take(Purpose::scratch, DType::f32, heads.query_heads, place.tokens);
  low_rank_gradient = place.per_token(Purpose::scratch, most_adapted * model.stored_rank());
  dropped = place.arena.take(Purpose::scratch, place.precision, 1, model.adapter.dropout > 0 ? largest_input : 0);
  const auto table_for = [&](const RopeSpec& rope) {
    return place.arena.take(Purpose::scratch, DType::f32, rope_table_rows(rope, place.positions()),
                            2 * std::ssize(rope.frequencies));
  };
  rope_table = table_for(model.spec.rope);
  if (model.spec.window_rope) window_rope_table = table_for(*model.spec.window_rope);
}

Pass Pass::part(int64_t first, int64_t count) const {
  Pass part = *this;
  for (Tensor* list : {&part.positions, &part.rope_rows, &part.token_keys}) *list = list->column_range(first, count);
  part.first_row += first;
  return part;
}

}  // namespace pptrain
