#include "cpu_backend.hpp"
#include "norm.hpp"

namespace pptrain::cpu {
namespace {

template <int stride>
void rotate_pairs(float* __restrict low, float* __restrict high, const float* angles, int64_t pairs, float sign) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float x = low[pair * stride];
    const float y = high[pair * stride];
    low[pair * stride] = x * angles[pair] - y * sign * angles[pairs + pair];
    high[pair * stride] = y * angles[pair] + x * sign * angles[pairs + pair];
  }
}

/// One token's heads.
struct TokenHeads {
  const HeadTransform& transform;
  int64_t row;

  int first_value_head() const { return transform.heads.query_heads + transform.heads.key_heads; }
  int count() const { return first_value_head() + transform.heads.key_heads; }
  Row of(const Tensor& qkv, int64_t head) const {
    return {qkv.row<float>(row) + head * transform.heads.size, transform.heads.size};
  }
  int source_of(int head) const {
    return transform.values_from_keys && head >= first_value_head() ? head - transform.heads.key_heads : head;
  }

  /// RoPE and the queries' scale; with a `sign` of -1, their backward pass.
  void apply_position(int head, Row values, float sign) const {
    const Rope& rope = transform.rope;
    if (!rope.table.empty() && head < first_value_head()) {
      const int64_t pairs = rope.table.columns / 2;
      const float* angles = rope.table.row<float>(rope.table_rows.row<int32_t>()[row]);
      rope.interleaved ? rotate_pairs<2>(values.data(), values.data() + 1, angles, pairs, sign)
                       : rotate_pairs<1>(values.data(), values.data() + pairs, angles, pairs, sign);
    }
    if (transform.query_beta == 0 || head >= transform.heads.query_heads) return;
    values *= query_factor(transform.query_beta, transform.positions.row<int32_t>()[row] / transform.query_period);
  }
};

}  // namespace

void CpuBackend::transform_heads(const Epilogue& qkv, const HeadTransform& transform, const Tensor& output) {
  for_each_finished_row(qkv, [&](int64_t row) {
    const TokenHeads heads{transform, row};
    for (int head = 0; head < heads.count(); ++head) {
      const Row input = heads.of(qkv.values, heads.source_of(head));
      if (head < transform.norm.weight.rows) {
        NormedRow(input, transform.norm, head).forward(heads.of(output, head));
      } else if (output.data != qkv.values.data) {
        heads.of(output, head) = input;
      }
      heads.apply_position(head, heads.of(output, head), 1);
    }
  });
}

void CpuBackend::transform_heads_backward(const Tensor& input, const HeadTransform& transform,
                                          const MatmulInput& gradient) {
  for_each_row(gradient.values.rows, [&](int64_t row) {
    const TokenHeads heads{transform, row};
    for (int head = 0; head < heads.count(); ++head) {
      const Row own = heads.of(gradient.values, head);
      const int source = heads.source_of(head);
      heads.apply_position(head, own, -1);
      if (head < transform.norm.weight.rows)
        NormedRow(heads.of(input, source), transform.norm, head).backward(own, own, Write::replace);
      if (source != head) heads.of(gradient.values, source) += own;
    }
  });
}

}  // namespace pptrain::cpu
