#include "delta_rule_rows.hpp"

#include "decoding.hpp"
#include "rows.hpp"
#include "scratch_matrix.hpp"

namespace pptrain::cpu {
namespace {

/// The calling thread's row, with the sigmoid of `values`.
template <class Values>
Row sigmoids_of(const Values& values) {
  thread_local AlignedBuffer buffer;
  Row result = row_of(matrix_in(buffer, 1, values.size()), 0);
  result = (1 + (-values).exp()).inverse();
  return result;
}

class Convolution {
 public:
  explicit Convolution(const DeltaRule& rule)
      : positions_(rule.positions.row<int32_t>()),
        inputs_(rule.qkvz.column_range(0, rule.shape.qkv_width())),
        by_distance_(matrix_in(buffer_, rule.shape.taps, inputs_.columns)) {
    for (int64_t channel = 0; channel < inputs_.columns; ++channel) {
      for (int64_t back = 0; back < by_distance_.rows; ++back) {
        by_distance_.row<float>(back)[channel] =
            rule.weights.convolution.row<float>(channel)[by_distance_.rows - 1 - back];
      }
    }
  }

  void forward(int64_t token, Row sum, const DecodedRows& rows = {}, const SequenceCache& cache = {}) const {
    const bool continues = rows.count() > 0 && token >= rows.prompt_rows;
    sum.setZero();
    for (int64_t back = 0; back < by_distance_.rows && back <= positions_[token]; ++back) {
      sum += row_of(by_distance_, back) *
             (continues && back > 0 ? row_of(cache.rows, cache_row(cache, rows, token, positions_[token] - back))
                                    : row_of(inputs_, token - back));
    }
  }

  void backward(int64_t token, const Tensor& gradient, Row sum) const {
    sum.setZero();
    for (int64_t ahead = 0; ahead < std::min(by_distance_.rows, gradient.rows - token); ++ahead) {
      if (ahead <= positions_[token + ahead]) sum += row_of(by_distance_, ahead) * row_of(gradient, token + ahead);
    }
  }

 private:
  const int32_t* positions_;
  Tensor inputs_;
  AlignedBuffer buffer_;
  Tensor by_distance_;  ///< row d weighs the input d tokens back
};

float inverse_rms(const DeltaRule& rule, const Row& head) {
  return 1 / std::sqrt(head.square().mean() + rule.weights.epsilon);
}

/// Calls `body(head_in)` for each token and value head. `head_in(tensor, first column)` gives that head's values.
template <class Body>
void for_each_value_head(const DeltaRule& rule, const Body& body) {
  const int64_t size = rule.shape.value_size;
  for_each_row(rule.read.rows * rule.shape.value_heads, [&](int64_t task) {
    body([&](const Tensor& tensor, int64_t first) {
      return Row(tensor.row<float>(task / rule.shape.value_heads) + first + task % rule.shape.value_heads * size, size);
    });
  });
}

}  // namespace

void convolve(const DeltaRule& rule, const DecodedRows& rows, const SequenceCache& cache) {
  const Convolution convolution(rule);
  for_each_row(rule.qkv.rows, [&](int64_t token) {
    Row row = row_of(rule.qkv, token);
    convolution.forward(token, row, rows, cache);
    row *= sigmoids_of(row);
    for (int64_t first = 0; first < 2 * rule.shape.key_width(); first += rule.shape.key_size) {
      auto head = row.segment(first, rule.shape.key_size);
      head *= 1 / std::sqrt(head.square().sum() + l2_norm_epsilon);
    }
  });
}

void convolve_backward(const DeltaRule& rule, const DeltaRuleGradients& gradients) {
  const Convolution convolution(rule);
  for_each_row(rule.qkv.rows, [&](int64_t token) {
    thread_local AlignedBuffer buffer;
    const Row sum = row_of(matrix_in(buffer, 1, rule.qkv.columns), 0);
    convolution.forward(token, sum);
    const Row sigmoids = sigmoids_of(sum);
    Row gradient = row_of(gradients.qkv, token);
    for (int64_t first = 0; first < 2 * rule.shape.key_width(); first += rule.shape.key_size) {
      const int64_t size = rule.shape.key_size;
      const Row unit(rule.qkv.row<float>(token) + first, size);
      const float length = std::sqrt((sum * sigmoids).segment(first, size).square().sum() + l2_norm_epsilon);
      auto head = gradient.segment(first, size);
      head = (head - unit * (head * unit).sum()) * (1 / length);
    }
    gradient *= sigmoids * (1 + sum * (1 - sigmoids));
  });
  for_each_row(rule.qkv.rows, [&](int64_t token) {
    convolution.backward(token, gradients.qkv, {gradients.qkvz.row<float>(token), rule.qkv.columns});
  });
}

void gate_heads(const DeltaRule& rule) {
  for_each_value_head(rule, [&](const auto& head_in) {
    const Row read = head_in(rule.read, 0);
    const Row gate = head_in(rule.qkvz, rule.shape.qkv_width());
    head_in(rule.output, 0) =
        read * inverse_rms(rule, read) * row_of(rule.weights.head_norm, 0) * gate * sigmoids_of(gate);
  });
}

void gate_heads_backward(const DeltaRule& rule, const DeltaRuleGradients& gradients) {
  for_each_value_head(rule, [&](const auto& head_in) {
    const Row read = head_in(rule.read, 0);
    const Row gate = head_in(rule.qkvz, rule.shape.qkv_width());
    const Row sigmoids = sigmoids_of(gate);
    const float factor = inverse_rms(rule, read);
    Row gradient = head_in(gradients.output, 0);
    gradient *= row_of(rule.weights.head_norm, 0) * sigmoids * factor;
    head_in(gradients.qkvz, rule.shape.qkv_width()) = gradient * read * (1 + gate * (1 - sigmoids));
    gradient *= gate;
    gradient -= read * ((gradient * read).mean() * factor * factor);
  });
}

}  // namespace pptrain::cpu
