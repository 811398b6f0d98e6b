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
auto sigmoid(const Values& values) {
  return (1.0F + (-values).exp()).inverse();
}

}  // namespace

void CpuBackend::rotate(const Pending& qkv, const Rotation& rotation, Direction direction) {
  const int64_t half = rotation.heads.size / 2;
  const float sign = direction == Direction::forward ? 1.0F : -1.0F;
  for_each_row(qkv.sum.rows, [&](int64_t row) {
    const Row angles = row_of(rotation.table, rotation.positions.row<int32_t>()[row]);
    for (int64_t head = 0; head < rotation.heads.query_heads + rotation.heads.key_heads; ++head) {
      for_each_pair(qkv.sum.row<float>(row) + head * 2 * half, half, [&](Row low, Row high, int64_t first) {
        const auto cosines = angles.segment(first, low.size());
        const auto sines = angles.segment(half + first, low.size()) * sign;
        const Piece old_low = low;
        low = low * cosines - high * sines;
        high = high * cosines + old_low * sines;
      });
    }
  });
}

void CpuBackend::gate(const Pending& gate_up, const Operand& output) {
  const int64_t width = output.values.columns;
  for_each_row(output.values.rows, [&](int64_t row) {
    const Row both = row_of(gate_up.sum, row);
    row_of(output.values, row) = both.head(width) * sigmoid(both.head(width)) * both.tail(width);
  });
}

void CpuBackend::gate_backward(const Pending& output_gradient, const Operand& gate_up) {
  for_each_row(gate_up.values.rows, [&](int64_t row) {
    const Row gradient = row_of(output_gradient.sum, row);
    for_each_pair(gate_up.values.row<float>(row), gradient.size(), [&](Row gate, Row up, int64_t first) {
      const Piece open = sigmoid(gate);
      const Piece passed = gradient.segment(first, gate.size()) * open;
      const Piece gate_gradient = passed * up * (1.0F + gate * (1.0F - open));
      up = passed * gate;
      gate = gate_gradient;
    });
  });
}

void CpuBackend::drop(const Tensor& input, const Dropout& dropout, const Tensor& output, Write write) {
  const DropoutMask mask = dropout.mask;
  for_each_row(input.rows, [&](int64_t row) {
    const uint32_t token_key = dropout.token_keys.row<uint32_t>()[row];
    const float* from = input.row<float>(row);
    auto* to = output.row<float>(row);
    for (int64_t group = 0; group < input.columns / DropoutMask::group; ++group) {
      const uint64_t drawn = mask.draw(token_key, group);
      for (int member = 0; member < DropoutMask::group; ++member, ++from, ++to) {
        *to = (write == Write::add ? *to : 0.0F) + *from * mask.factor(drawn, member);
      }
    }
  });
}

}  // namespace pptrain::cpu
