#include "pptrain/model/token_rows.hpp"

#include <algorithm>

#include "pptrain/backend/profile.hpp"

namespace pptrain {
namespace {

constexpr int64_t matmul_multiple = 8;

}  // namespace

ParameterSpec parameter_for_token_rows(const AdapterTensor& tensor) {
  return {{tensor.shape.name},
          tensor.layer,
          OptimizerGroup::base_rate,
          round_up(tensor.shape.rows, matmul_multiple),
          tensor.shape.columns};
}

EmbeddingRows::EmbeddingRows(const Placement& place, std::span<const int32_t> trained_tokens, const Parameter& rows)
    : rows_(rows),
      scale_(place.model.spec.embedding_scale),
      one_hot_(place.arena.take(Purpose::adapter, place.precision, place.tokens, rows.value.rows)),
      frozen_rows_(place.arena.take(Purpose::adapter, DType::i32, 1, place.tokens)) {
  for (int64_t row = 0; row < std::ssize(trained_tokens); ++row) row_of_token_[trained_tokens[row]] = row;
}

Tensor EmbeddingRows::upload_one_hot(Backend& backend, std::span<const int32_t> tokens) const {
  const Tensor one_hot = one_hot_.top(std::ssize(tokens));
  std::vector<float> values(one_hot.count());
  for (int64_t at = 0; at < one_hot.rows; ++at) {
    if (const auto row = row_of_token_.find(tokens[at]); row != row_of_token_.end())
      values[at * one_hot.columns + row->second] = 1;
  }
  upload_as(backend, values.data(), DType::f32, one_hot);
  return one_hot;
}

void EmbeddingRows::forward(Backend& backend, std::span<const int32_t> tokens, const Tensor& embedded) const {
  const ProfileScope scope(backend, labels::lora);
  std::vector<int32_t> kept(tokens.size());
  for (int32_t at = 0; at < std::ssize(kept); ++at) kept[at] = row_of_token_.contains(tokens[at]) ? -1 : at;
  const Tensor indices = frozen_rows_.column_range(0, embedded.rows);
  backend.upload(kept.data(), indices);
  backend.gather_rows(embedded, indices, embedded);  // each row stays where it is, or is cleared
  backend.matmul(upload_one_hot(backend, tokens), rows_.value, scale_, embedded, Write::add);
}

void EmbeddingRows::backward(Backend& backend, std::span<const int32_t> tokens, const Tensor& gradient) const {
  const ProfileScope scope(backend, labels::lora);
  backend.matmul(transpose(upload_one_hot(backend, tokens)), gradient, scale_, rows_.gradient, Write::add);
}

HeadRows::HeadRows(const Placement& place, const AdapterSpec& adapter, int64_t chunk_rows)
    : tokens_(adapter.tokens_in(TokenTable::head)),
      first_token_(std::ranges::min(tokens_) / matmul_multiple * matmul_multiple),
      logit_scale_(place.model.spec.logit_scale) {
  const int64_t count = round_up(std::ssize(tokens_), matmul_multiple);
  const int64_t span = round_up(std::ranges::max(tokens_) + 1 - first_token_, matmul_multiple);
  one_hot_ = place.arena.take(Purpose::adapter, place.precision, span, count);
  replaced_ = place.arena.take(Purpose::adapter, place.precision, count, place.model.spec.hidden);
  picked_ = place.arena.take(Purpose::scratch, place.precision, chunk_rows, count);
}

void HeadRows::load(Backend& backend, const Tensor& head_weights) const {
  backend.zero(one_hot_);
  for (size_t row = 0; row < tokens_.size(); ++row) {
    std::vector<float> values(one_hot_.columns);
    values[row] = 1;
    upload_as(backend, values.data(), DType::f32, one_hot_.row_range(tokens_[row] - first_token_, 1));
  }
  backend.matmul(transpose(one_hot_), head_weights.row_range(first_token_, one_hot_.rows), 1, replaced_,
                 Write::replace);
}

void HeadRows::add_to_logits(Backend& backend, const Parameter& rows, const Tensor& input, const Tensor& logits) const {
  const Tensor change = picked_.top(input.rows);
  backend.matmul(input, transpose(rows.value), logit_scale_, change, Write::replace);
  backend.matmul(input, transpose(replaced_), -logit_scale_, change, Write::add);
  backend.matmul(change, transpose(one_hot_), 1, span_in(logits), Write::add);
}

void HeadRows::add_rows_gradient(Backend& backend, const Parameter& rows, const Tensor& input,
                                 const Tensor& logits_gradient) const {
  const Tensor picked = picked_.top(input.rows);
  backend.matmul(span_in(logits_gradient), one_hot_, 1, picked, Write::replace);
  backend.matmul(transpose(picked), input, logit_scale_, rows.gradient, Write::add);
}

void HeadRows::add_to_input_gradient(Backend& backend, const Parameter& rows, const Tensor& input_gradient) const {
  const Tensor picked = picked_.top(input_gradient.rows);
  backend.matmul(picked, replaced_, -logit_scale_, input_gradient, Write::add);
  backend.matmul(picked, rows.value, logit_scale_, input_gradient, Write::add);
}

}  // namespace pptrain
