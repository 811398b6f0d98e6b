#include "pptrain/model/head.hpp"

#include <algorithm>

#include "pptrain/model/decoder_layer.hpp"
#include "pptrain/model/embedding.hpp"

namespace pptrain {

Head::Head(const Placement& place)
    : vocabulary_(place.model.spec.vocabulary),
      logit_scale_(place.model.spec.logit_scale),
      logit_cap_(place.model.spec.logit_cap),
      norm_(take_norm(place)) {
  Arena& arena = place.arena;
  const int64_t hidden = place.model.spec.hidden;
  // An odd size, such as 32001, would rule out the fast products.
  weights_ = arena.take(Purpose::weights, place.precision, round_up(vocabulary_, 64), hidden);
  rows_ = arena.take(Purpose::scratch, DType::i32, 1, place.tokens);
  labels_ = arena.take(Purpose::scratch, DType::i32, 1, place.tokens);
  losses_ = arena.take(Purpose::scratch, DType::f32, 1, place.tokens);
  target_weights_ = arena.take(Purpose::scratch, DType::f32, 1, place.tokens);
  for (Tensor* buffer : {&picked_, &normalized_}) {
    *buffer = arena.take(Purpose::scratch, place.precision, std::min(chunk_tokens, place.tokens), hidden);
  }
  logits_ = arena.take(Purpose::scratch, place.precision, picked_.rows, weights_.rows);
}

void Head::load(const Loader& loader, const ModelSpec& spec) const {
  loader.load_norm(tensor_names::final_norm, spec, norm_.weight);
  loader.load(stored_name(tensor_names::head, loader.source, spec), weights_.top(vocabulary_));
  loader.backend.zero(weights_.row_range(vocabulary_, weights_.rows - vocabulary_));
}

Tensor Head::project(Backend& backend, const Tensor& hidden, const Tensor& rows) const {
  const int64_t count = rows.columns;
  backend.gather_rows(hidden, rows, picked_.top(count));
  backend.normalize(picked_.top(count), norm_, {normalized_.top(count)});
  backend.matmul(normalized_.top(count), transpose(weights_), logit_scale_, logits_.top(count), Write::replace);
  return logits_.top(count);
}

std::vector<float> Head::losses(Backend& backend, int64_t targets) const {
  return download_floats(backend, losses_.column_range(0, targets));
}

std::vector<float> Head::logits(Backend& backend, const Tensor& hidden, int32_t row) const {
  const Tensor rows = rows_.column_range(0, traits_of(backend.kind()).row_multiple);
  backend.upload(std::vector(rows.columns, row).data(), rows);
  std::vector<float> values =
      download_floats(backend, project(backend, hidden, rows).top(1).column_range(0, vocabulary_));
  for (float& value : values) value = logit_cap_ > 0 ? logit_cap_ * std::tanh(value / logit_cap_) : value;
  return values;
}

void Head::run(Backend& backend, const Tensor& hidden, std::span<const int32_t> target_rows,
               std::span<const int32_t> target_labels, const Tensor& total,
               const std::optional<LossGradient>& gradient) const {
  const int64_t targets = std::ssize(target_rows);
  backend.upload(target_rows.data(), rows_.column_range(0, targets));
  backend.upload(target_labels.data(), labels_.column_range(0, targets));
  const bool weighted = gradient && !gradient->weights.empty();
  if (weighted) backend.upload(gradient->weights.data(), target_weights_.column_range(0, targets));
  if (gradient) backend.zero(gradient->hidden);
  for (int64_t first = 0; first < targets; first += logits_.rows) {
    const int64_t count = std::min(logits_.rows, targets - first);
    const Tensor rows = rows_.column_range(first, count);
    const Tensor picked = picked_.top(count);
    const Tensor normalized = normalized_.top(count);
    const Tensor logits = project(backend, hidden, rows);
    backend.cross_entropy({logits, labels_.column_range(first, count), losses_.column_range(first, count), vocabulary_,
                           gradient ? gradient->scale : 0, logit_cap_,
                           weighted ? target_weights_.column_range(first, count) : Tensor{}});
    if (!gradient) continue;
    backend.matmul(logits, weights_, logit_scale_, normalized, Write::replace);
    backend.normalize_backward(picked, norm_, normalized, {normalized}, Write::replace);
    backend.scatter_rows(normalized, rows, gradient->hidden);
  }
  backend.accumulate(losses_.column_range(0, targets), Summand::values, total);
}

}  // namespace pptrain
