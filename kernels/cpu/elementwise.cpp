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

}  // namespace

void CpuBackend::add(const Tensor& residual, const Epilogue& branch, const MatmulInput& sum) {
  for_each_finished_row(
      branch, [&](int64_t row) { row_of(sum.values, row) = row_of(residual, row) + row_of(branch.values, row); });
}

void CpuBackend::gate(const Epilogue& gate_up, Activation activation, bool /*keep*/, const MatmulInput& output) {
  const int64_t width = output.values.columns;
  for_each_finished_row(gate_up, [&](int64_t row) {
    const Row gate(gate_up.values.row<float>(row), width);
    row_of(output.values, row) = gate * sigmoid_of(gate, activation) * row_of(gate_up.values, row).tail(width);
  });
}

void CpuBackend::gate_backward(const Epilogue& output_gradient, Activation activation, const MatmulInput& gate_up) {
  for_each_finished_row(output_gradient, [&](int64_t row) {
    Row gradient = row_of(output_gradient.values, row);  // the gate's output replaces it
    for_each_pair(gate_up.values.row<float>(row), gradient.size(), [&](Row gate, Row up, int64_t first) {
      const Piece sigmoid = sigmoid_of(gate, activation);
      const Piece passed = gradient.segment(first, gate.size()) * sigmoid;
      const Piece gate_gradient =
          passed * up * (1.0F + gate * (1.0F - sigmoid) * (activation.linear + 3 * activation.cubic * gate.square()));
      gradient.segment(first, gate.size()) = gate * sigmoid * up;
      up = passed * gate;
      gate = gate_gradient;
    });
  });
  add_factor_gradients(output_gradient.values, output_gradient);
}

void CpuBackend::sigmoid_gate(const Tensor& gates, const Tensor& values, const Tensor& output) {
  for_each_row(values.rows,
               [&](int64_t row) { row_of(output, row) = sigmoid_of(row_of(gates, row), silu) * row_of(values, row); });
}

void CpuBackend::sigmoid_gate_backward(const Tensor& gates, const Tensor& values, const Tensor& gradient,
                                       const Tensor& gates_gradient) {
  for_each_row(values.rows, [&](int64_t row) {
    Row sigmoid(floats(values.columns), values.columns);
    sigmoid = sigmoid_of(row_of(gates, row), silu);
    row_of(gradient, row) *= sigmoid;
    row_of(gates_gradient, row) = row_of(gradient, row) * row_of(values, row) * (1.0F - sigmoid);
  });
}

}  // namespace pptrain::cpu
