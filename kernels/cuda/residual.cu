// The strip operations around the residual stream.

#include "epilogue.cuh"

namespace pptrain::cuda {
namespace {

/// The weight of the norm that is folded into a matmul.
struct FoldedWeight {
  template <class Operation>
  PPTRAIN_DEVICE FoldedWeight(const Operation& operation, const StripLane& place)
      : weight(folded_weight(operation.norm_weight, place.exists ? place.column : 0)) {}

  template <class Row>
  PPTRAIN_DEVICE void measure(Row& row, const typename Row::Stored& values) const {
    if constexpr (Row::is_f16) {
      row.measure(values);
    } else {
      row.measure(values * weight);
    }
  }

  Packed<false> weight;
};

/// The operand is the residual.
struct AddResidual {
  static constexpr OperationTraits traits{.measures = true, .sums = true};
  using Constants = FoldedWeight;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& constants, Row& row) const {
    const auto sum = Row::Stored::of(row.results[0] + row.operand(0).widened());
    row.write(output, sum);
    row.sum = dot_of(sum.widened(), sum.widened());
    constants.measure(row, sum);
  }

  Pitched<const Half> operands[1];
  Pitched<Half> output;
  Rows<const float> norm_weight;
};

struct Apply {
  static constexpr OperationTraits traits{};
  using Constants = NoConstants;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& /*constants*/, Row& row) const {
    row.write(output, Row::Stored::of(row.results[0]));
  }

  Pitched<Half> output;
};

struct Measure {
  static constexpr OperationTraits traits{.measures = true};
  using Constants = NoConstants;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& /*constants*/, Row& row) const {
    row.measure(row.operand(0));
  }

  Pitched<const Half> operands[1];
};

/// It also sums the first operand times the last: the squares for a folded norm, or a gradient's dots.
template <int count>
struct MeasureAndSum {
  static constexpr OperationTraits traits{.measures = true, .sums = true};
  using Constants = FoldedWeight;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& constants, Row& row) const {
    row.sum = dot_of(row.operand(0).widened(), row.operand(count - 1).widened());
    constants.measure(row, row.operand(0));
  }

  Pitched<const Half> operands[count];
  Rows<const float> norm_weight{};
};

/// The operand is the matmul's forward input.
struct ApplyBackward {
  static constexpr OperationTraits traits{.gives_input = true};
  using Constants = NoConstants;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& /*constants*/, Row& row) const {
    row.write(output, Row::Stored::of(row.results[0]));
    row.forward_input = row.operand(0);
  }

  Pitched<const Half> operands[1];
  Pitched<Half> output;
};

/// The operands are the norm's input, and the gradient that it adds to.
struct FoldedNormBackward {
  static constexpr OperationTraits traits{.measures = true, .gives_input = true};
  using Constants = FoldedWeight;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& constants, Row& row) const {
    const float inverse = row.scalar(inverse_rms_scalar);
    const Vector weight = constants.weight.widened();
    const Vector unweighted = row.operand(0).widened() * inverse;
    const float along_input = row.scalar(dot_scalar) * inverse_width;
    const auto gradient =
        Row::Stored::of((row.results[0] * weight + unweighted * -along_input) * inverse + row.operand(1).widened());
    row.write(output, gradient);
    row.forward_input = Row::Stored::of(unweighted * weight);
    row.measure(gradient);
  }

  Pitched<const Half> operands[2];
  Pitched<Half> output;
  Rows<const float> norm_weight;
  float inverse_width;
};

template <class Operation>
void run_forward_strips(const CudaBackend& backend, const char* name, const Epilogue& epilogue,
                        const MatmulInput& output, const Operation& operation) {
  if (const auto deltas = thin_deltas(epilogue, 1); deltas && !has_masks(epilogue))
    return run_strips<ThinReader<1>>(backend, {name, output.values.columns, output, epilogue, *deltas}, operation);
  run_general_strips<1>(backend, {name, output.values.columns, output, epilogue, epilogue.deltas}, operation);
}

}  // namespace

void CudaBackend::add(const Tensor& residual, const Epilogue& branch, const MatmulInput& sum) {
  run_forward_strips(*this, "adding", branch, sum, AddResidual{{residual}, sum.values, sum.folded_norm.weight});
}

void CudaBackend::apply_epilogue(const Epilogue& epilogue) {
  if (epilogue.is_final()) return;
  const char* name = "applying an epilogue";
  if (const auto deltas = thin_deltas(epilogue, 1); deltas && epilogue.has_factor_gradients()) {
    return run_backward_strips<1>(*this, {name, epilogue.values.columns, {epilogue.values}, epilogue, *deltas},
                                  ApplyBackward{{epilogue.forward_input}, epilogue.values});
  }
  add_factor_gradients(epilogue.forward_input, epilogue);
  run_forward_strips(*this, name, epilogue, {epilogue.values}, Apply{epilogue.values});
}

void CudaBackend::measure_input(const MatmulInput& input) {
  if (input.absmax.empty() && input.dots.empty()) return;
  const Epilogue none{};
  const StripWork work{"measuring an input", input.values.columns, input, none, none.deltas};
  const Tensor& values = input.values;
  if (!input.dots.empty())
    return run_strips<NoReader<false, true>>(*this, work, MeasureAndSum<2>{{values, input.forward_result}});
  if (!input.inverse_rms.empty())
    return run_strips<NoReader<false, false>>(*this, work, MeasureAndSum<1>{{values}, input.folded_norm.weight});
  if (values.type == DType::f16) return run_strips<NoReader<true, true>>(*this, work, Measure{{values}});
  if (values.columns % strip_width != 0) return run_strips<NoReader<false, true>>(*this, work, Measure{{values}});
  run_strips<NoReader<false, false, 6>>(*this, work, Measure{{values}});
}

void CudaBackend::folded_norm_backward(const MatmulInput& input, const Epilogue& output_gradient,
                                       const MatmulInput& input_gradient) {
  const auto deltas = thin_deltas(output_gradient, 1, most_deltas);
  if (!deltas) broken_promise("few ranks and whole strips under a folded norm");
  const int64_t width = input.values.columns;
  const StripWork work{"normalizing backward", width,     input_gradient, output_gradient, *deltas,
                       input.inverse_rms,      input.dots};
  const FoldedNormBackward operation{{input.values, input_gradient.values},
                                     input_gradient.values,
                                     input.folded_norm.weight,
                                     1 / static_cast<float>(width)};
  deltas->size() <= 2 ? run_backward_strips<2>(*this, work, operation) : run_backward_strips<3>(*this, work, operation);
}

}  // namespace pptrain::cuda
