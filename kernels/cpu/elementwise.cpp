#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

/// Holds what an in-place update still needs, on the stack.
constexpr int piece_size = 256;
using Piece = Eigen::Array<float, Eigen::Dynamic, 1, Eigen::ColMajor, piece_size, 1>;

/// Calls `body` with matching pieces of a row's two halves, and their offset in a half.
template <class Body>
void for_each_pair(float* halves, int64_t half, const Body& body) {
  for (int64_t first = 0; first < half; first += piece_size) {
    const int64_t count = std::min<int64_t>(piece_size, half - first);
    body(Row(halves + first, count), Row(halves + half + first, count), first);
  }
}

template <class Values>
auto sigmoid_of(const Values& gate, Activation activation) {
  return (1.0F + (gate * (-activation.linear - activation.cubic * gate.square())).exp()).inverse();
}

template <int stride>
void rotate_pairs(float* __restrict low, float* __restrict high, const float* angles, int64_t pairs, float sign) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float x = low[pair * stride];
    const float y = high[pair * stride];
    low[pair * stride] = x * angles[pair] - y * sign * angles[pairs + pair];
    high[pair * stride] = y * angles[pair] + x * sign * angles[pairs + pair];
  }
}

}  // namespace

void CpuBackend::add(const Tensor& residual, const Epilogue& branch, const Tensor& sum) {
  for_each_finished_row(branch,
                        [&](int64_t row) { row_of(sum, row) = row_of(residual, row) + row_of(branch.values, row); });
}

void CpuBackend::apply_rope(const Epilogue& qkv, const Rope& rope, Direction direction) {
  const int64_t pairs = rope.table.columns / 2;
  const float sign = direction == Direction::forward ? 1.0F : -1.0F;
  for_each_finished_row(qkv, [&](int64_t row) {
    const float* angles = rope.table.row<float>(rope.table_rows.row<int32_t>()[row]);
    for (int64_t head = 0; head < rope.heads.query_heads + rope.heads.key_heads; ++head) {
      float* values = qkv.values.row<float>(row) + head * rope.heads.size;
      rope.interleaved ? rotate_pairs<2>(values, values + 1, angles, pairs, sign)
                       : rotate_pairs<1>(values, values + pairs, angles, pairs, sign);
    }
  });
}

void CpuBackend::gate(const Epilogue& gate_up, Activation activation, bool /*keep*/, const QuantizedInput& output) {
  const int64_t width = output.values.columns;
  for_each_finished_row(gate_up, [&](int64_t row) {
    const Row gate(gate_up.values.row<float>(row), width);
    row_of(output.values, row) = gate * sigmoid_of(gate, activation) * row_of(gate_up.values, row).tail(width);
    quantize_input_row(output, row);
  });
}

void CpuBackend::gate_backward(const Epilogue& output_gradient, Activation activation, const QuantizedInput& gate_up) {
  for_each_finished_row(output_gradient, [&](int64_t row) {
    const Row gradient = row_of(output_gradient.values, row);
    for_each_pair(gate_up.values.row<float>(row), gradient.size(), [&](Row gate, Row up, int64_t first) {
      const Piece sigmoid = sigmoid_of(gate, activation);
      const Piece passed = gradient.segment(first, gate.size()) * sigmoid;
      const Piece gate_gradient =
          passed * up * (1.0F + gate * (1.0F - sigmoid) * (activation.linear + 3 * activation.cubic * gate.square()));
      up = passed * gate;
      gate = gate_gradient;
    });
    quantize_input_row(gate_up, row);
  });
}

}  // namespace pptrain::cpu
