#include "gguf_tensors.hpp"

#include <fmt/format.h>

namespace pptrain {
namespace {

/// Where the adapter has the row or column that llama.cpp has at an index.
using Source = std::function<int64_t(int64_t)>;

int64_t same_index(int64_t index) { return index; }

/// llama.cpp's RoPE may pair neighbouring columns of a head, where transformers pairs its two halves.
Source interleaved_halves(int64_t head_size) {
  return [=](int64_t row) {
    const int64_t within = row % head_size;
    return row - within + within % 2 * head_size / 2 + within / 2;
  };
}

/// In llama.cpp the delta rule's value heads take turns among the key heads. They start at `first`.
Source value_heads_in_turns(const DeltaRuleSpec& rule, int64_t first) {
  return [&rule, first](int64_t index) {
    if (index < first) return index;
    const int64_t head = (index - first) / rule.value_size;
    const int64_t own_head = head % rule.key_heads * (rule.value_heads / rule.key_heads) + head / rule.key_heads;
    return index + (own_head - head) * rule.value_size;
  };
}

/// Of a dense projection's outputs for B, and of its inputs for A.
Source order_of(const ModelSpec& spec, const TensorSpec& weight, LoraPart part) {
  const int head_size = weight.projection->gguf_head_size;
  if (part == LoraPart::b && head_size > 0) return interleaved_halves(head_size);
  const auto* rule = std::get_if<DeltaRuleSpec>(&spec.layer(weight.layer).mixer);
  if (!rule) return same_index;
  // Values are the last outputs of the first matmul's projections, and all inputs of the second.
  for (const Projection& projection : (part == LoraPart::b ? rule->qkvz : rule->output).projections) {
    if (weight.name != tensor_names::of(weight.layer, projection.name)) continue;
    return value_heads_in_turns(*rule, part == LoraPart::b ? weight.rows - rule->value_width() : 0);
  }
  return same_index;
}

std::vector<float> gathered(const std::vector<float>& values, int64_t rows, int64_t columns, const Source& row_at,
                            const Source& column_at) {
  std::vector<int64_t> from(columns);
  for (int64_t column = 0; column < columns; ++column) from[column] = column_at(column);
  std::vector<float> result(rows * columns);
  for (int64_t row = 0; row < rows; ++row) {
    const float* source = &values[row_at(row) * columns];
    for (int64_t column = 0; column < columns; ++column) result[row * columns + column] = source[from[column]];
  }
  return result;
}

GgufTensor dense_tensor(const std::string& name, const AdapterTensor& tensor, const Source& order,
                        const AdapterReader& adapter) {
  const auto values = [=, &adapter] {
    const bool is_b = tensor.part == LoraPart::b;
    return gathered(adapter.read(tensor), tensor.shape.rows, tensor.shape.columns, is_b ? order : same_index,
                    is_b ? same_index : order);
  };
  return {name, {tensor.shape.columns, tensor.shape.rows}, values};
}

/// For share `index` of the `count` that each expert's outputs are split into. All shares have the whole A.
GgufTensor experts_tensor(const std::string& name, const AdapterTensor& tensor, int64_t index, int64_t count,
                          const AdapterReader& adapter) {
  const MatrixShape all = tensor.device_shape();
  const int64_t expert_rows = all.rows / tensor.experts;
  const int64_t rows = tensor.part == LoraPart::b ? expert_rows / count : expert_rows;
  const auto values = [=, &adapter] {
    const auto row_at = [&](int64_t row) { return row / rows * expert_rows + index * rows % expert_rows + row % rows; };
    return gathered(tensor.to_device_order(adapter.read(tensor)), tensor.experts * rows, all.columns, row_at,
                    same_index);
  };
  return {name, {all.columns, rows, tensor.experts}, values};
}

}  // namespace

std::vector<GgufTensor> gguf_tensors(const ModelSpec& spec, const AdapterReader& adapter) {
  std::vector<GgufTensor> tensors;
  for (const TensorSpec& weight : spec.tensors.all()) {
    for (const AdapterTensor& tensor : adapter_tensors_of(weight, adapter.spec())) {
      const std::string name = weight.projection->gguf_name + (tensor.part == LoraPart::a ? ".lora_a" : ".lora_b");
      if (weight.experts == 0) {
        tensors.push_back(dense_tensor(name, tensor, order_of(spec, weight, tensor.part), adapter));
      } else if (name.find("{}") == std::string::npos) {
        tensors.push_back(experts_tensor(name, tensor, 0, 1, adapter));
      } else {
        tensors.push_back(experts_tensor(fmt::format(fmt::runtime(name), "gate"), tensor, 0, 2, adapter));
        tensors.push_back(experts_tensor(fmt::format(fmt::runtime(name), "up"), tensor, 1, 2, adapter));
      }
    }
  }
  return tensors;
}

}  // namespace pptrain
