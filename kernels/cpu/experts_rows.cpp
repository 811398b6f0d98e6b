// What lies between the experts' GEMMs, and the sums of their results.

#include "blocks.hpp"
#include "experts.hpp"
#include "rows.hpp"

namespace pptrain::cpu {
namespace {

float shared_share(const GatedResult& shared, int64_t token) {
  return 1 / (1 + std::exp(-*shared.logits.row<float>(token)));
}

/// One row's factors. Its comparisons let a NaN through.
struct GateFactors {
  GateFactors(const Routing& routing, const ExpertGate& form, const Tensor& gate_up, int64_t row)
      : raw(row_of(gate_up, row)) {
    if (!form.bias.empty()) raw += row_of(form.bias, routing.row_experts.row<int32_t>()[row]);
    const auto raw_gate = raw.head(raw.size() / 2);
    const auto raw_up = raw.tail(raw.size() / 2);
    gate = (raw_gate > form.limit).select(form.limit, raw_gate);
    up = (raw_up.abs() > form.limit).select(form.limit * raw_up.sign(), raw_up) + form.up_offset;
    sigmoid = (1.0F + (gate * (-form.activation.linear - form.activation.cubic * gate.square())).exp()).inverse();
  }

  Eigen::ArrayXf raw;  ///< gate and up before their limits
  Eigen::ArrayXf gate;
  Eigen::ArrayXf up;
  Eigen::ArrayXf sigmoid;
};

}  // namespace

void CpuExperts::quantize(const ExpertInput& input) {
  backend_.quantize_input({input.values, input.codes, input.absmax});
}

void CpuExperts::gate(const Routing& routing, const ExpertGate& gate, const Tensor& gate_up,
                      const ExpertInput& output) {
  for_each_row(routing.rows(), [&](int64_t row) {
    const GateFactors own(routing, gate, gate_up, row);
    row_of(output.values, row) = own.gate * own.sigmoid * own.up * routing.row_weights.row<float>()[row];
  });
  quantize(output);
}

void CpuExperts::gate_backward(const Routing& routing, const ExpertGate& gate, const Tensor& output_gradient,
                               const ExpertInput& gate_up, const Tensor& weight_gradients) {
  const int64_t width = output_gradient.columns;
  for_each_row(routing.rows(), [&](int64_t row) {
    const GateFactors own(routing, gate, gate_up.values, row);
    const Row incoming = row_of(output_gradient, row);
    weight_gradients.row<float>()[row] = (incoming * own.gate * own.sigmoid * own.up).sum();
    const auto passed = incoming * own.sigmoid * routing.row_weights.row<float>()[row];
    const auto slope = 1.0F + own.gate * (1.0F - own.sigmoid) *
                                  (gate.activation.linear + 3 * gate.activation.cubic * own.gate.square());
    Row result = row_of(gate_up.values, row);
    result.head(width) = (own.raw.head(width) > gate.limit).select(0, passed * own.up * slope);
    result.tail(width) = (own.raw.tail(width).abs() > gate.limit).select(0, passed * own.gate);
  });
  quantize(gate_up);
}

void CpuExperts::combine(const Routing& routing, const Summands& summands, const Tensor& sum) {
  for_each_row(routing.tokens(), [&](int64_t token) {
    Row total(floats(sum.columns), sum.columns);
    total = 0;
    for (int64_t i = 0; i < routing.choices.columns; ++i) {
      total += row_of(summands.rows, routing.choice_rows.row<int32_t>(token)[i]);
      if (summands.bias.empty()) continue;
      total +=
          row_of(summands.bias, routing.choices.row<int32_t>(token)[i]) * routing.choice_weights.row<float>(token)[i];
    }
    if (!summands.shared.values.empty())
      total += row_of(summands.shared.values, token) * shared_share(summands.shared, token);
    if (!summands.residual.empty()) total += row_of(summands.residual, token);
    row_of(sum, token) = total;
  });
}

void CpuExperts::shared_gate_backward(const GatedResult& shared, const Tensor& sum_gradient,
                                      const Tensor& logit_gradients) {
  for_each_row(sum_gradient.rows, [&](int64_t token) {
    const float share = shared_share(shared, token);
    Row values = row_of(shared.values, token);
    *logit_gradients.row<float>(token) = (values * row_of(sum_gradient, token)).sum() * share * (1 - share);
    values = row_of(sum_gradient, token) * share;
  });
}

}  // namespace pptrain::cpu
