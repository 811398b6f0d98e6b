#include "pptrain/architecture/adapter.hpp"

#include <fmt/format.h>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

bool keeps_its_order(const AdapterTensor& tensor) {
  return tensor.part == LoraPart::a || (tensor.experts == 0 && tensor.order.run == 0);
}

/// Calls `visit` with each value's index on the device, and in files.
template <class Visit>
void for_each_place(const AdapterTensor& tensor, const Visit& visit) {
  const int64_t experts = std::max(tensor.experts, 1);
  const int64_t outputs = tensor.part == LoraPart::b ? tensor.shape.rows : tensor.shape.columns;
  const int64_t rank = tensor.part == LoraPart::b ? tensor.shape.columns / experts : 1;
  for (int64_t row = 0; row < outputs; ++row) {
    const int64_t first_in_file = tensor.order.stored_row(row, outputs) * rank * experts;
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (int64_t i = 0; i < rank; ++i)
        visit((expert * outputs + row) * rank + i, first_in_file + i * experts + expert);
    }
  }
}

}  // namespace

int vocabulary_with(const TokenLists& tokens, const ModelSpec& model) {
  int vocabulary = model.vocabulary;
  for (const std::vector<int32_t>& list : tokens) {
    for (const int32_t token : list) vocabulary = std::max(vocabulary, token + 1);
  }
  return vocabulary;
}

void AdapterSpec::train_tokens(const std::set<int32_t>& more) {
  for (std::vector<int32_t>& list : tokens) {
    std::ranges::set_difference(more, std::set(list.begin(), list.end()), std::back_inserter(list));
    if (std::ssize(list) <= most_trained_tokens) continue;
    refuse(
        "the job would train {} tokens, and pptrain trains at most {}. Shorten model.add_tokens or lora.train_tokens",
        list.size(), most_trained_tokens);
  }
}

MatrixShape AdapterTensor::device_shape() const {
  if (part != LoraPart::b || experts == 0) return shape;
  return {shape.name, experts * shape.rows, shape.columns / experts};
}

std::vector<float> AdapterTensor::to_device_order(std::vector<float> values) const {
  if (keeps_its_order(*this)) return values;
  std::vector<float> ordered(values.size());
  for_each_place(*this, [&](int64_t on_device, int64_t in_file) { ordered[on_device] = values[in_file]; });
  return ordered;
}

std::vector<float> AdapterTensor::to_file_order(std::vector<float> values) const {
  if (keeps_its_order(*this)) return values;
  std::vector<float> ordered(values.size());
  for_each_place(*this, [&](int64_t on_device, int64_t in_file) { ordered[in_file] = values[on_device]; });
  return ordered;
}

std::string adapter_tensor_name(const TensorSpec& weight, LoraPart part) {
  constexpr std::array endings{"A.weight", "B.weight", "magnitude_vector"};
  return fmt::format("{}.lora_{}", weight.projection->adapter_name, endings.at(static_cast<size_t>(part)));
}

std::vector<AdapterTensor> adapter_tensors_of(const TensorSpec& weight, const AdapterSpec& adapter) {
  std::vector<AdapterTensor> tensors;
  if (!adapter.adapts(weight)) return tensors;
  const auto add = [&](LoraPart part, int64_t rows, int64_t columns) {
    tensors.push_back(
        {{adapter_tensor_name(weight, part), rows, columns}, weight.layer, part, weight.experts, weight.order});
  };
  const int64_t ranks = int64_t{adapter.rank} * std::max(weight.experts, 1);
  add(LoraPart::a, ranks, weight.columns);
  add(LoraPart::b, weight.outputs(), ranks);
  if (adapter.dora) add(LoraPart::magnitudes, 1, weight.rows);
  return tensors;
}

AdapterTensor token_rows_of(const ModelSpec& model, const AdapterSpec& adapter, TokenTable table) {
  const bool is_head = table == TokenTable::head;
  const char* embedding = model.multimodal ? "model.language_model.embed_tokens" : "model.embed_tokens";
  return {.shape = {fmt::format("base_model.model.{}.token_adapter.trainable_tokens_delta",
                                is_head ? "lm_head" : embedding),
                    std::ssize(adapter.tokens_in(table)), model.hidden},
          .layer = is_head ? model.layer_count() - 1 : 0,
          .part = LoraPart::token_rows,
          .table = table};
}

std::vector<AdapterTensor> token_tensors(const ModelSpec& model, const AdapterSpec& adapter) {
  std::vector<AdapterTensor> tensors;
  for (const TokenTable table : token_tables) {
    const bool is_copy = table == TokenTable::head && model.tied_embeddings;
    if (!adapter.tokens_in(table).empty() && !is_copy) tensors.push_back(token_rows_of(model, adapter, table));
  }
  return tensors;
}

std::vector<AdapterTensor> adapter_tensors(const ModelSpec& model, const AdapterSpec& adapter) {
  std::vector<AdapterTensor> tensors;
  for (const TensorSpec& weight : model.tensors.all())
    std::ranges::move(adapter_tensors_of(weight, adapter), std::back_inserter(tensors));
  std::ranges::move(token_tensors(model, adapter), std::back_inserter(tensors));
  return tensors;
}

}  // namespace pptrain
