// What lies between the experts' GEMMs, and the sums of their results.

#include "experts_rows.cuh"
#include "hadamard.cuh"

namespace pptrain::cuda {
namespace {

/// An ExpertInput as the kernel that writes it sees it.
struct WrittenInput {
  WrittenInput(const ExpertInput& input)
      : values(input.values),
        codes(input.codes),
        absmax(input.absmax),
        columns(static_cast<int>(input.values.columns)),
        transform_size(hadamard_size(columns)) {}

  /// The whole warp calls it, and may just have written the row, which it then finds in the cache.
  PPTRAIN_DEVICE void quantize(int row) const {
    if (!codes.data) return;
    __syncwarp();
    const Hadamard hadamard(transform_size, false);
    const auto for_transformed = [&](const auto& use) {
      for (int first = 0; first < columns; first += largest_hadamard) {
        const int column = first + lane() * vector_size;
        const uint4 stored = column < columns ? load_bits(&values[row][column]) : uint4{};
        const Vector transformed = hadamard({stored.x, stored.y, stored.z, stored.w});
        if (column < columns) use(transformed, column);
      }
    };
    uint32_t bits = 0;
    for_transformed([&](const Vector& transformed, int /*column*/) { bits = absmax_bits(transformed, bits); });
    const float largest = __uint_as_float(ptx::warp_max(bits));
    if (lane() == 0) absmax.data[row] = largest;
    for_transformed([&](const Vector& transformed, int column) {
      reinterpret_cast<uint2&>(codes[row][column]) = int8_codes(transformed, code_factor(largest));
    });
  }

  Rows<Half> values;
  Rows<int8_t> codes;
  Rows<float> absmax;
  int columns;
  int transform_size;
};

__global__ void quantize_expert_input_kernel(WrittenInput input, int rows) {
  if (RowWarps::row() < rows) input.quantize(RowWarps::row());
}

struct GateArguments {
  GateArguments(const ExpertGate& gate, const Tensor& values)
      : gate_up(values),
        bias(gate.bias),
        activation(gate.activation),
        limit(gate.limit),
        up_offset(gate.up_offset),
        width(static_cast<int>(values.columns / 2)) {}

  PPTRAIN_DEVICE Vector biased(int row, int expert, int column) const {
    const Vector values = load(gate_up[row] + column);
    return bias.data ? values + load(bias[expert] + column) : values;
  }

  Rows<const Half> gate_up;
  Rows<const float> bias;
  Activation activation;
  float limit;
  float up_offset;
  int width;
};

/// One column's factors. Its comparisons let a NaN through.
struct LimitedGate {
  PPTRAIN_DEVICE LimitedGate(const GateArguments& form, float raw_gate, float raw_up)
      : caps_gate(raw_gate > form.limit),
        caps_up(fabsf(raw_up) > form.limit),
        gate(caps_gate ? form.limit : raw_gate),
        up((caps_up ? copysignf(form.limit, raw_up) : raw_up) + form.up_offset),
        sigmoid(logistic(gate * (form.activation.linear + form.activation.cubic * gate * gate))) {}

  PPTRAIN_DEVICE float result() const { return gate * sigmoid * up; }

  bool caps_gate;
  bool caps_up;
  float gate;
  float up;
  float sigmoid;
};

__global__ void expert_gate_kernel(RoutingLists routing, GateArguments form, WrittenInput output) {
  const int row = RowWarps::row();
  if (row >= routing.rows()) return;
  const int expert = routing.row_experts[row];
  const float weight = routing.row_weights[row];
  RowWarps::for_columns(form.width, [&](int column) {
    const Vector gates = form.biased(row, expert, column);
    const Vector ups = form.biased(row, expert, form.width + column);
    store(output.values[row] + column,
          make_vector([&](int i) { return LimitedGate(form, gates[i], ups[i]).result() * weight; }));
  });
  output.quantize(row);
}

__global__ void expert_gate_backward_kernel(RoutingLists routing, GateArguments form, Rows<const Half> output_gradient,
                                            WrittenInput gate_up, Rows<float> weight_gradients) {
  const int row = RowWarps::row();
  if (row >= routing.rows()) return;
  const int expert = routing.row_experts[row];
  const float weight = routing.row_weights[row];
  float dot = 0;
  RowWarps::for_columns(form.width, [&](int column) {
    Vector gates = form.biased(row, expert, column);
    Vector ups = form.biased(row, expert, form.width + column);
    const Vector incoming = load(output_gradient[row] + column);
#pragma unroll
    for (int i = 0; i < vector_size; ++i) {
      const LimitedGate own(form, gates[i], ups[i]);
      dot += incoming[i] * own.result();
      const float passed = incoming[i] * weight * own.sigmoid;
      const float steepness = form.activation.linear + 3 * form.activation.cubic * own.gate * own.gate;
      gates[i] = own.caps_gate ? 0 : passed * own.up * (1 + own.gate * (1 - own.sigmoid) * steepness);
      ups[i] = own.caps_up ? 0 : passed * own.gate;
    }
    store(gate_up.values[row] + column, gates);
    store(gate_up.values[row] + form.width + column, ups);
  });
  dot = reduce_lanes<warp_size>(dot, Sum());
  if (lane() == 0) weight_gradients.data[row] = dot;
  gate_up.quantize(row);
}

struct SummandRows {
  Rows<const Half> rows;
  Rows<const float> bias;
  Rows<const Half> residual;
  Rows<const Half> shared;
  Rows<const float> shared_logits;
};

__global__ void combine_kernel(Cells cells, RoutingLists routing, SummandRows summands, Rows<Half> sum) {
  const auto [token, column, exists] = cells.mine();
  if (!exists) return;
  Vector total{};
#pragma unroll 4
  for (int choice = 0; choice < routing.chosen; ++choice)
    total = total + load(summands.rows[routing.choice_rows[token][choice]] + column);
  for (int choice = 0; summands.bias.data && choice < routing.chosen; ++choice) {
    total =
        total + load(summands.bias[routing.choices[token][choice]] + column) * routing.choice_weights[token][choice];
  }
  if (summands.shared.data)
    total = total + load(summands.shared[token] + column) * logistic(summands.shared_logits[token][0]);
  store(sum[token] + column, summands.residual.data ? total + load(summands.residual[token] + column) : total);
}

__global__ void shared_gate_backward_kernel(int tokens, int columns, Rows<const float> logits,
                                            Rows<const Half> sum_gradient, Rows<Half> values,
                                            Rows<Half> logit_gradients) {
  const int token = RowWarps::row();
  if (token >= tokens) return;
  const float share = logistic(logits[token][0]);
  float dot = 0;
  RowWarps::for_columns(columns, [&](int column) {
    const Vector incoming = load(sum_gradient[token] + column);
    dot += sum_of(incoming * load(values[token] + column));
    store(values[token] + column, incoming * share);
  });
  dot = reduce_lanes<warp_size>(dot, Sum());
  if (lane() == 0) store_one(logit_gradients[token], dot * share * (1 - share));
}

}  // namespace

void CudaExperts::quantize(const ExpertInput& input) {
  launch(quantize_expert_input_kernel, RowWarps::shape("quantizing for experts", backend_.stream(), input.values.rows),
         input, static_cast<int>(input.values.rows));
}

void CudaExperts::gate(const Routing& routing, const ExpertGate& gate, const Tensor& gate_up,
                       const ExpertInput& output) {
  launch(expert_gate_kernel, RowWarps::shape("expert gates", backend_.stream(), routing.rows()), routing,
         {gate, gate_up}, output);
}

void CudaExperts::gate_backward(const Routing& routing, const ExpertGate& gate, const Tensor& output_gradient,
                                const ExpertInput& gate_up, const Tensor& weight_gradients) {
  launch(expert_gate_backward_kernel, RowWarps::shape("expert gates backward", backend_.stream(), routing.rows()),
         routing, {gate, gate_up.values}, output_gradient, gate_up, weight_gradients);
}

void CudaExperts::combine(const Routing& routing, const Summands& summands, const Tensor& sum) {
  const Cells cells(sum);
  launch(combine_kernel, cells.shape("adding up experts", backend_.stream()), cells, routing,
         {summands.rows, summands.bias, summands.residual, summands.shared.values, summands.shared.logits}, sum);
}

void CudaExperts::shared_gate_backward(const GatedResult& shared, const Tensor& sum_gradient,
                                       const Tensor& logit_gradients) {
  launch(shared_gate_backward_kernel, RowWarps::shape("shared gate backward", backend_.stream(), sum_gradient.rows),
         static_cast<int>(sum_gradient.rows), static_cast<int>(sum_gradient.columns), shared.logits, sum_gradient,
         shared.values, logit_gradients);
}

}  // namespace pptrain::cuda
