#include "metered_backend.hpp"

#include <algorithm>

namespace pptrain {
namespace {

int64_t passes_over(Write write) { return write == Write::add ? 2 : 1; }

}  // namespace

void MeteredBackend::meter(std::string_view name, int64_t bytes, double flops, const std::function<void()>& operation) {
  if (!calls_) return operation();
  Timestamp begin = inner_.stamp();
  operation();
  calls_->push_back({name, flops, static_cast<double>(bytes), std::move(begin), inner_.stamp()});
}

double MeteredBackend::attention_product_flops(const Attention& attention) const {
  return 2 * mean_keys_ * static_cast<double>(attention.output.values.count());
}

void MeteredBackend::zero(const Tensor& tensor) {
  meter("zero", tensor.bytes(), [&] { inner_.zero(tensor); });
}

void MeteredBackend::expand(const FrozenMatrix& matrix, const Tensor& weights) {
  meter("expand weights", matrix.values.bytes() + matrix.scales.bytes() + weights.bytes(),
        [&] { inner_.expand(matrix, weights); });
}

void MeteredBackend::multiply(const Factor& left, const Factor& right, float scale, const Tensor& result, Write write) {
  const bool thin = left.transposed || std::min(result.columns, left.columns()) <= widest_adapter_;
  meter(thin ? "adapter products" : "frozen products",
        left.matrix.bytes() + right.matrix.bytes() + passes_over(write) * result.bytes(),
        2 * static_cast<double>(result.count() * left.columns()),
        [&] { inner_.multiply(left, right, scale, result, write); });
}

void MeteredBackend::add(const Tensor& residual, const Pending& branch, const Tensor& sum) {
  meter("add", 3 * sum.bytes(), [&] { inner_.add(residual, branch, sum); });
}

void MeteredBackend::normalize(const Tensor& input, const RmsNorm& norm, const Operand& output) {
  meter("norm", 2 * input.bytes(), [&] { inner_.normalize(input, norm, output); });
}

void MeteredBackend::add_normalize(const Tensor& residual, const Pending& branch, const Tensor& sum,
                                   const RmsNorm& norm, const Operand& output) {
  meter("add and norm", 4 * sum.bytes(), [&] { inner_.add_normalize(residual, branch, sum, norm, output); });
}

void MeteredBackend::normalize_backward(const Tensor& input, const RmsNorm& norm, const Pending& output_gradient,
                                        const Operand& input_gradient) {
  meter("norm backward", 4 * input.bytes(),
        [&] { inner_.normalize_backward(input, norm, output_gradient, input_gradient); });
}

void MeteredBackend::rotate(const Pending& qkv, const Rotation& rotation, Direction direction) {
  const Tensor rotated = qkv.sum.column_range(0, rotation.heads.query_width() + rotation.heads.key_width());
  meter("RoPE", 2 * rotated.bytes(), [&] { inner_.rotate(qkv, rotation, direction); });
}

void MeteredBackend::attend(const Attention& attention) {
  meter("attention", attention.qkv.bytes() + attention.output.values.bytes(), 2 * attention_product_flops(attention),
        [&] { inner_.attend(attention); });
}

void MeteredBackend::attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  meter("attention backward", 2 * (attention.qkv.bytes() + attention.output.values.bytes()),
        5 * attention_product_flops(attention), [&] { inner_.attend_backward(attention, gradients); });
}

void MeteredBackend::gate(const Pending& gate_up, const Operand& output) {
  meter("gate", 3 * output.values.bytes(), [&] { inner_.gate(gate_up, output); });
}

void MeteredBackend::gate_backward(const Pending& output_gradient, const Operand& gate_up) {
  meter("gate backward", 5 * output_gradient.sum.bytes(), [&] { inner_.gate_backward(output_gradient, gate_up); });
}

void MeteredBackend::drop(const Tensor& input, const Dropout& dropout, const Tensor& output, Write write) {
  meter("dropout", (1 + passes_over(write)) * input.bytes(), [&] { inner_.drop(input, dropout, output, write); });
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
