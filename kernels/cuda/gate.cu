// The MLP's gate, as strip operations. Its output is not saved: the backward pass computes it again, to the same bits.

#include "epilogue.cuh"

namespace pptrain::cuda {
namespace {

/// An Activation with its constants multiplied out. SiLU, which has no cubic term, is a variant of its own.
template <bool has_cubic>
struct GateFunction {
  GateFunction(Activation activation)
      : linear(activation.linear), cubic(activation.cubic), exponent{-log2_e * linear, -log2_e * cubic} {}

  PPTRAIN_DEVICE Vector sigmoid(const Vector& x) const {
    return make_vector([&](int i) {
      return ptx::reciprocal(1 + ptx::exp2(x[i] * (has_cubic ? exponent[0] + exponent[1] * x[i] * x[i] : exponent[0])));
    });
  }
  /// Of x * sigmoid.
  PPTRAIN_DEVICE Vector slope(const Vector& x, const Vector& sigmoid, const Vector& result) const {
    return make_vector([&](int i) {
      const float growth = has_cubic ? linear + 3 * cubic * x[i] * x[i] : linear;
      return sigmoid[i] + result[i] * (growth - growth * sigmoid[i]);
    });
  }

  float linear;
  float cubic;
  float exponent[2];
};

template <bool has_cubic, bool keeps>
struct Gate {
  static constexpr OperationTraits traits{.measures = true};
  using Constants = NoConstants;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& /*constants*/, Row& row) const {
    const auto gates = Row::Stored::of(row.results[0]);
    const auto ups = Row::Stored::of(row.results[1]);
    if (keeps) row.write(kept[0], gates);
    if (keeps) row.write(kept[1], ups);
    const auto gated = Row::Stored::of(gates.widened() * function.sigmoid(gates.widened()) * ups.widened());
    row.write(output, gated);
    row.measure(gated);
  }

  GateFunction<has_cubic> function;
  Pitched<Half> kept[2];
  Pitched<Half> output;
};

/// The operands are the two halves, and their gradients replace them.
template <bool has_cubic, bool writes_output>
struct GateBackward {
  static constexpr OperationTraits traits{.measures = true, .sums = true, .gives_input = true};
  using Constants = NoConstants;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& /*constants*/, Row& row) const {
    const Vector gates = row.operand(0).widened();
    const Vector ups = row.operand(1).widened();
    const Vector sigmoid = function.sigmoid(gates);
    const Vector activated = gates * sigmoid;
    const Vector of_gates = row.results[0] * ups * function.slope(gates, sigmoid, activated);
    const Vector of_ups = row.results[0] * activated;
    row.sum = dot_of(of_gates, gates) + dot_of(of_ups, ups);
    row.forward_input = Row::Stored::of(activated * ups);
    if (writes_output && output.data) row.write(output, row.forward_input);
    row.write(gradients[0], Row::Stored::of(of_gates));
    row.write(gradients[1], Row::Stored::of(of_ups));
    row.measure(Row::Stored::of(of_gates));
    row.measure(Row::Stored::of(of_ups));
  }

  GateFunction<has_cubic> function;
  Pitched<const Half> operands[2];
  Pitched<Half> gradients[2];
  Pitched<Half> output{};
};

Tensor half_of(const Tensor& both, int half) {
  return both.empty() ? both : both.column_range(half * both.columns / 2, both.columns / 2);
}

template <bool keeps>
void run_gate(const CudaBackend& backend, const Epilogue& gate_up, Activation activation, const MatmulInput& output) {
  const Tensor kept = keeps ? gate_up.values : Tensor{};
  const auto deltas = thin_deltas(gate_up, 2);
  const StripWork work{"gating", output.values.columns, output, gate_up, deltas ? *deltas : gate_up.deltas};
  if (deltas && activation.cubic == 0) {
    return run_strips<ThinReader<2>>(
        backend, work, Gate<false, keeps>{activation, {half_of(kept, 0), half_of(kept, 1)}, output.values});
  }
  const Gate<true, keeps> operation{activation, {half_of(kept, 0), half_of(kept, 1)}, output.values};
  deltas ? run_strips<ThinReader<2>>(backend, work, operation) : run_general_strips<2>(backend, work, operation);
}

}  // namespace

void CudaBackend::gate(const Epilogue& gate_up, Activation activation, bool keep, const MatmulInput& output) {
  (keep && !gate_up.is_final() ? run_gate<true> : run_gate<false>)(*this, gate_up, activation, output);
}

void CudaBackend::gate_backward(const Epilogue& output_gradient, Activation activation, const MatmulInput& gate_up) {
  const Tensor gates = half_of(gate_up.values, 0);
  const Tensor ups = half_of(gate_up.values, 1);
  const auto deltas = thin_deltas(output_gradient, 1);
  // The halves are measured one by one, so no block of the transform may lie in both.
  const bool measures = gates.columns % hadamard_size(gate_up.values.columns) == 0;
  MatmulInput measured = gate_up;
  if (!measures) measured.absmax = {};
  const StripWork work{"gating backward", gates.columns, measured, output_gradient,
                       deltas ? *deltas : output_gradient.deltas};
  if (deltas && activation.cubic == 0 && !has_masks(output_gradient))
    return run_strips<ThinReader<1>>(*this, work, GateBackward<false, false>{activation, {gates, ups}, {gates, ups}});
  if (deltas)
    return run_backward_strips<1>(*this, work, GateBackward<true, false>{activation, {gates, ups}, {gates, ups}});
  const Tensor output = output_gradient.has_factor_gradients() ? output_gradient.values : Tensor{};
  run_general_strips<1>(*this, work, GateBackward<true, true>{activation, {gates, ups}, {gates, ups}, output});
  add_factor_gradients(output, output_gradient);
  if (!measures) measure_input({gate_up.values, gate_up.absmax});
}

}  // namespace pptrain::cuda
