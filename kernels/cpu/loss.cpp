#include "blocks.hpp"
#include "cpu_backend.hpp"
#include "rows.hpp"

namespace pptrain::cpu {

void CpuBackend::gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) {
  for_each_row(picked.rows, [&](int64_t row) {
    const int32_t index = indices.row<int32_t>()[row];
    if (index < 0) {
      row_of(picked, row).setZero();
    } else {
      row_of(picked, row) = row_of(all, index);
    }
  });
}

void CpuBackend::scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) {
  for_each_row(picked.rows, [&](int64_t row) {
    const int32_t index = indices.row<int32_t>()[row];
    if (index >= 0) row_of(all, index) = row_of(picked, row);
  });
}

void CpuBackend::cross_entropy(const CrossEntropy& loss) {
  for_each_row(loss.logits.rows, [&](int64_t row) {
    const int32_t label = loss.labels.row<int32_t>()[row];
    float& result = loss.losses.row<float>()[row];
    Row padded = row_of(loss.logits, row);
    if (label == ignored_label) {
      padded.setZero();
      result = 0;
      return;
    }
    padded.tail(padded.size() - loss.vocabulary).setZero();
    auto logits = padded.head(loss.vocabulary);
    Row slopes(floats(logits.size()), logits.size());
    if (loss.cap > 0) {
      logits = (logits / loss.cap).tanh();
      slopes = 1 - logits.square();
      logits *= loss.cap;
    }
    const float maximum = logits.maxCoeff();
    const float chosen = logits[label] - maximum;
    logits = (logits - maximum).exp();
    const float sum = logits.sum();
    result = std::log(sum) - chosen;
    const float scale = loss.gradient_scale * (loss.weights.empty() ? 1 : loss.weights.row<float>()[row]);
    logits *= scale / sum;
    logits[label] -= scale;
    if (loss.cap > 0) logits *= slopes;
  });
}

}  // namespace pptrain::cpu
