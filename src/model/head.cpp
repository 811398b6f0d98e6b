#include "pptrain/model/head.hpp"

#include <algorithm>

#include "pptrain/backend/decoding.hpp"
#include "pptrain/backend/profile.hpp"
#include "pptrain/model/lora.hpp"

namespace pptrain {

Head::Head(const Placement& place)
    : matmul_(head_matmul(place.model.spec.tensors)),
      vocabulary_(place.model.spec.vocabulary),
      logit_scale_(place.model.spec.logit_scale),
      logit_cap_(place.model.spec.logit_cap),
      norm_(place, no_layer, place.model.spec.final_norm) {
  Arena& arena = place.arena;
  const int64_t hidden = place.model.spec.hidden;
  // An odd size, such as 32001, would rule out the fast matmuls.
  weights_ = arena.take(Purpose::weights, place.precision,
                        round_up(vocabulary_, place.int8_head ? HeadCodes::row_multiple : 64), hidden);
  rows_ = arena.take(Purpose::scratch, DType::i32, 1, place.tokens);
  labels_ = arena.take(Purpose::scratch, DType::i32, 1, place.tokens);
  losses_ = arena.take(Purpose::scratch, DType::f32, 1, place.tokens);
  target_weights_ = arena.take(Purpose::scratch, DType::f32, 1, place.tokens);
  for (Tensor* buffer : {&picked_, &normalized_}) {
    *buffer = arena.take(Purpose::scratch, place.precision, std::min(chunk_tokens, place.tokens), hidden);
  }
  logits_ = arena.take(Purpose::scratch, place.precision, picked_.rows, weights_.rows);
  if (place.int8_head) codes_.emplace(place, weights_, picked_.rows);
  const std::span<const AdapterSpec> adapters = place.model.adapters();
  for (size_t index = 0; index < adapters.size(); ++index) {
    if (!adapters[index].tokens_in(TokenTable::head).empty())
      trained_rows_.try_emplace(index, place, adapters[index], picked_.rows);
  }
}

void Head::load(const Loader& loader) const {
  norm_.load(loader);
  loader.load(loader.spec.tensors.at(tensor_names::head), weights_.top(vocabulary_));
  loader.backend.zero(weights_.row_range(vocabulary_, weights_.rows - vocabulary_));
  if (codes_) codes_->fill(loader, weights_);
  for (const auto& [index, rows] : trained_rows_) rows.load(loader.backend, weights_);
}

Tensor Head::normalize(Backend& backend, const Tensor& hidden, const Tensor& rows) const {
  const int64_t count = rows.columns;
  backend.gather_rows(hidden, rows, picked_.top(count));
  backend.normalize(picked_.top(count), norm_.norm(), {normalized_.top(count)});
  return normalized_.top(count);
}

void Head::exact_matmul(Backend& backend, Direction direction, const Tensor& input, const Tensor& result) const {
  backend.matmul(input, {weights_, direction == Direction::forward}, logit_scale_, result, Write::replace);
}

void Head::matmul(const Pass& pass, Direction direction, const Tensor& input, const Tensor& result) const {
  const FrozenMatrix stored{Quantization::none, weights_, {}, {}, logit_scale_};
  if (pass.decoded && pass.backend.decoding()->reads_directly(stored, input.rows))
    return pass.backend.decoding()->matmul(input, stored, result);
  if (!codes_ || !runs_in_int8(pass.options.int8_choice, matmul_, direction))
    return exact_matmul(pass.backend, direction, input, result);
  codes_->matmul(pass.backend, direction, input, logit_scale_, result);
  if (!pass.calibration) return;
  RowSample in_int8(pass.backend, result);
  exact_matmul(pass.backend, direction, input, result);
  RowSample exact(pass.backend, result);
  const int64_t count = direction == Direction::forward ? vocabulary_ : result.columns;
  if (direction == Direction::forward) {  // only the differences between logits count
    in_int8.center(count);
    exact.center(count);
  }
  pass.calibration->note(matmul_, direction, in_int8.error_against(exact, 0, count));
}

const HeadRows* Head::trained_rows_in(const Pass& pass) const {
  const auto found = pass.options.adapter ? trained_rows_.find(pass.options.adapter->index()) : trained_rows_.end();
  return found == trained_rows_.end() ? nullptr : &found->second;
}

void Head::find_logits(const Pass& pass, const Tensor& normalized, const Tensor& logits) const {
  matmul(pass, Direction::forward, normalized, logits);
  if (const HeadRows* trained = trained_rows_in(pass))
    trained->add_to_logits(pass.backend, pass.options.adapter->head_rows(), normalized, logits);
}

void Head::logits_backward(const Pass& pass, const Tensor& logits_gradient, const Tensor& normalized) const {
  const HeadRows* trained = trained_rows_in(pass);
  if (!trained) return matmul(pass, Direction::backward, logits_gradient, normalized);
  const Parameter& rows = pass.options.adapter->head_rows();
  trained->add_rows_gradient(pass.backend, rows, normalized, logits_gradient);
  matmul(pass, Direction::backward, logits_gradient, normalized);
  trained->add_to_input_gradient(pass.backend, rows, normalized);
}

std::vector<float> Head::losses(Backend& backend, int64_t targets) const {
  return download_floats(backend, losses_.column_range(0, targets));
}

Tensor Head::logits(const Pass& pass, const Tensor& hidden, const Tensor& rows) const {
  find_logits(pass, normalize(pass.backend, hidden, rows), logits_.top(rows.columns));
  return logits_.top(rows.columns);
}

void Head::run(const Pass& pass, const Tensor& hidden, std::span<const int32_t> target_rows,
               std::span<const int32_t> target_labels, const Tensor& total,
               const std::optional<LossGradient>& gradient) const {
  Backend& backend = pass.backend;
  const ProfileScope scope(backend, labels::head);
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
    const Tensor normalized = normalize(backend, hidden, rows);
    const Tensor logits = logits_.top(count);
    find_logits(pass, normalized, logits);
    ProfileScope(backend, labels::loss)
        ->cross_entropy({logits, labels_.column_range(first, count), losses_.column_range(first, count), vocabulary_,
                         gradient ? gradient->scale : 0, logit_cap_,
                         weighted ? target_weights_.column_range(first, count) : Tensor{}});
    if (!gradient) continue;
    logits_backward(pass, logits, normalized);
    backend.normalize_backward(picked, norm_.norm(), normalized, {normalized}, Write::replace);
    backend.scatter_rows(normalized, rows, gradient->hidden);
  }
  backend.accumulate(losses_.column_range(0, targets), Summand::values, total);
}

Costs Head::cost(const CostBasis& basis) const {
  const double chunks = std::ceil(basis.targets / static_cast<double>(logits_.rows));
  const double logits = basis.targets * static_cast<double>(logits_.columns);
  const double logit_bytes = logits * basis.element_bytes;
  const auto weights = static_cast<double>(weights_.count());
  const double flops = 4 * basis.targets * weights;
  const OperationCost loss{.label = labels::loss, .bytes = 2 * logit_bytes, .launches = chunks};
  if (!codes_) {
    return {{labels::head, 2 * (chunks * weights * basis.element_bytes + logit_bytes), flops, Arithmetic::matmul,
             6 * chunks},
            loss};
  }
  const auto slices = static_cast<double>(divide_up(logits_.columns, codes_->slice_columns()));
  // The accumulators are scaled into logits, and their gradient is measured and quantized.
  return {{labels::head, 2 * chunks * weights + 5 * logits, flops, Arithmetic::int8_matmul, (slices + 1) * chunks},
          {.label = labels::head, .bytes = 5 * logits + 3 * logit_bytes, .launches = (slices + 11) * chunks},
          loss};
}

}  // namespace pptrain
