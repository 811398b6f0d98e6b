#include "metered_backend.hpp"

#include <algorithm>

namespace pptrain {
namespace {

int64_t passes_over(Write write) { return write == Write::add ? 2 : 1; }
int64_t bytes_of(const QuantizedInput& quantized) { return quantized.values.bytes() + quantized.codes.bytes(); }
int64_t bytes_of(const Epilogue& epilogue) {
  return (epilogue.accumulators.empty() ? epilogue.values : epilogue.accumulators).bytes();
}

double flops_of(const LoraDelta& delta) { return 2 * static_cast<double>(delta.low.count() * delta.factor.rows); }
double flops_of(const Epilogue& epilogue) {
  double flops = 0;
  for (const LoraDelta& delta : epilogue.deltas) flops += flops_of(delta);
  return flops;
}

}  // namespace

void MeteredBackend::meter(std::string_view name, int64_t bytes, double flops, const std::function<void()>& operation) {
  if (!calls_) return operation();
  Timestamp begin = inner_.stamp();
  operation();
  calls_->push_back({name, flops, static_cast<double>(bytes), std::move(begin), inner_.stamp()});
}

double MeteredBackend::attention_product_flops(const Attention& attention) const {
  return 2 * mean_keys_ * static_cast<double>(attention.output.count());
}

void MeteredBackend::zero(const Tensor& tensor) {
  meter("zero", tensor.bytes(), [&] { inner_.zero(tensor); });
}

void MeteredBackend::dequantize(const FrozenMatrix& matrix, const Tensor& weights) {
  meter("expand weights", matrix.values.bytes() + matrix.scales.bytes() + weights.bytes(),
        [&] { inner_.dequantize(matrix, weights); });
}

void MeteredBackend::matmul(const MatmulOperand& left, const MatmulOperand& right, float scale, const Tensor& result,
                            Write write) {
  const bool thin = left.transposed || std::min(result.columns, left.columns()) <= widest_adapter_;
  const char* frozen = result.type == DType::i32 ? "frozen products in int8" : "frozen products";
  meter(thin ? "adapter products" : frozen,
        left.matrix.bytes() + right.matrix.bytes() + passes_over(write) * result.bytes(),
        2 * static_cast<double>(result.count() * left.columns()),
        [&] { inner_.matmul(left, right, scale, result, write); });
}

void MeteredBackend::lora_backward(const Tensor& result_gradient, std::span<const LoraGradients> deltas, float scale) {
  int64_t bytes = 0;
  double flops = 0;
  for (const LoraGradients& gradients : deltas) {
    bytes += result_gradient.column_range(0, gradients.factor.rows).bytes();
    flops += 2 * flops_of(gradients.delta);
  }
  meter("adapter products", bytes, flops, [&] { inner_.lora_backward(result_gradient, deltas, scale); });
}

void MeteredBackend::requantize_to_int8(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) {
  meter("rotate weights", matrix.values.bytes() + matrix.scales.bytes() + codes.bytes(),
        [&] { inner_.requantize_to_int8(matrix, direction, codes); });
}

void MeteredBackend::quantize_input(const QuantizedInput& quantized) {
  if (!quantized.codes.empty()) meter("encode", bytes_of(quantized), [&] { inner_.quantize_input(quantized); });
}

void MeteredBackend::apply_epilogue(const Epilogue& epilogue) {
  if (!epilogue.is_final())
    meter("resolve", bytes_of(epilogue) + epilogue.values.bytes(), flops_of(epilogue),
          [&] { inner_.apply_epilogue(epilogue); });
}

void MeteredBackend::add(const Tensor& residual, const Epilogue& branch, const Tensor& sum) {
  meter("add", bytes_of(branch) + 2 * sum.bytes(), flops_of(branch), [&] { inner_.add(residual, branch, sum); });
}

void MeteredBackend::normalize(const Tensor& input, const Norm& norm, const QuantizedInput& output) {
  meter("norm", input.bytes() + bytes_of(output), [&] { inner_.normalize(input, norm, output); });
}

void MeteredBackend::normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                                        const QuantizedInput& input_gradient, Write write) {
  meter("norm backward", (1 + passes_over(write)) * input.bytes() + bytes_of(input_gradient),
        [&] { inner_.normalize_backward(input, norm, output_gradient, input_gradient, write); });
}

void MeteredBackend::apply_rope(const Epilogue& qkv, const Rope& rope, Direction direction) {
  meter("RoPE", bytes_of(qkv) + qkv.values.bytes(), flops_of(qkv), [&] { inner_.apply_rope(qkv, rope, direction); });
}

void MeteredBackend::attend(const Attention& attention) {
  meter("attention", attention.qkv.bytes() + attention.output.bytes(), 2 * attention_product_flops(attention),
        [&] { inner_.attend(attention); });
}

void MeteredBackend::attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  meter("attention backward", 2 * (attention.qkv.bytes() + attention.output.bytes()),
        5 * attention_product_flops(attention), [&] { inner_.attend_backward(attention, gradients); });
}

void MeteredBackend::gate(const Epilogue& gate_up, Activation activation, bool keep, const QuantizedInput& output) {
  meter("gate", bytes_of(gate_up) + bytes_of(output) + (keep ? gate_up.values.bytes() : 0), flops_of(gate_up),
        [&] { inner_.gate(gate_up, activation, keep, output); });
}

void MeteredBackend::gate_backward(const Epilogue& output_gradient, Activation activation,
                                   const QuantizedInput& gate_up) {
  meter("gate backward", bytes_of(output_gradient) + gate_up.values.bytes() + bytes_of(gate_up),
        flops_of(output_gradient), [&] { inner_.gate_backward(output_gradient, activation, gate_up); });
}

void MeteredBackend::drop(const Tensor& input, const Dropout& dropout, const Tensor& output) {
  meter("dropout", 2 * input.bytes(), [&] { inner_.drop(input, dropout, output); });
}

void MeteredBackend::find_gains(const Tensor& weights, const Tensor& change, const Gains& gains) {
  meter("DoRA", 2 * weights.bytes(), [&] { inner_.find_gains(weights, change, gains); });
}

void MeteredBackend::amplify(const Tensor& input, const Tensor& factors, const Tensor& output) {
  meter("DoRA", 2 * input.bytes(), [&] { inner_.amplify(input, factors, output); });
}

void MeteredBackend::add_column_dots(const Tensor& left, const Tensor& right, const Tensor& factors,
                                     const Tensor& accumulators) {
  meter("DoRA", 2 * left.bytes(), [&] { inner_.add_column_dots(left, right, factors, accumulators); });
}

void MeteredBackend::gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) {
  meter("pick targets", 2 * picked.bytes(), [&] { inner_.gather_rows(all, indices, picked); });
}

void MeteredBackend::scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) {
  meter("pick targets", 2 * picked.bytes(), [&] { inner_.scatter_rows(picked, indices, all); });
}

void MeteredBackend::cross_entropy(const CrossEntropy& loss) {
  meter("cross entropy", 2 * loss.logits.bytes(), [&] { inner_.cross_entropy(loss); });
}

void MeteredBackend::accumulate(const Tensor& values, Summand summand, const Tensor& total) {
  meter("sums", values.bytes(), [&] { inner_.accumulate(values, summand, total); });
}

void MeteredBackend::update(const TrainedState& state, const AdamWStep& step) {
  meter("AdamW", 8 * state.master.bytes(), [&] { inner_.update(state, step); });
}

}  // namespace pptrain
