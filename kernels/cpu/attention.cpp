// Each task takes one sequence and walks its queries in blocks, so that the scores of a block stay in the cache.
// oneDNN runs a matmul on the calling thread when it is called from a parallel region.

#include <algorithm>

#include "cpu_backend.hpp"
#include "decoding.hpp"
#include "rows.hpp"
#include "scratch_matrix.hpp"
#include "sequences.hpp"

namespace pptrain::cpu {
namespace {

constexpr int64_t block_rows = 64;

Tensor head_of(const Tensor& tensor, const HeadShape& heads, Sequence sequence, int64_t head) {
  return tensor.row_range(sequence.first, sequence.length).column_range(head * heads.size, heads.size);
}

Tensor dense_copy(const Tensor& head, AlignedBuffer& buffer) {
  const Tensor copy = matrix_in(buffer, head.rows, head.columns);
  for (int64_t row = 0; row < head.rows; ++row) row_of(copy, row) = row_of(head, row);
  return copy;
}

/// Every block reads the keys and values again. In place, their rows can lie a page apart and so compete for a few
/// cache sets, which dense copies avoid.
struct Qkv {
  Qkv(const Tensor& qkv, const HeadShape& heads, Sequence sequence, int64_t head)
      : queries(head_of(qkv, heads, sequence, head)) {
    thread_local AlignedBuffer key_buffer;
    thread_local AlignedBuffer value_buffer;
    const int64_t key_head = heads.query_heads + head / heads.group();
    keys = dense_copy(head_of(qkv, heads, sequence, key_head), key_buffer);
    values = dense_copy(head_of(qkv, heads, sequence, key_head + heads.key_heads), value_buffer);
  }

  Tensor queries;
  Tensor keys;
  Tensor values;
};

void apply_cap(const Tensor& scores, float cap) {
  for (int64_t row = 0; cap > 0 && row < scores.rows; ++row)
    row_of(scores, row) = (row_of(scores, row) / cap).tanh() * cap;
}

float sink_of(const Attention& attention, int64_t head) {
  return attention.sinks.empty() ? -INFINITY : attention.sinks.row<float>()[head];
}

/// In place. Returns the log-sum-exp, which includes the sink.
float softmax(Row scores, float sink) {
  const float maximum = std::max(scores.maxCoeff(), sink);
  scores = (scores - maximum).exp();
  const float sum = scores.sum() + std::exp(sink - maximum);
  scores *= 1.0F / sum;
  return maximum + std::log(sum);
}

/// The scores of the queries from `first` on, against all keys that any of them sees.
struct ScoreBlock {
  ScoreBlock(Backend& backend, const Attention& attention, const Qkv& qkv, int64_t first_query)
      : first(first_query),
        window(attention.window),
        first_key(std::max<int64_t>(0, first + 1 - window)),
        scores(scores_in(std::min(block_rows, qkv.queries.rows - first))) {
    backend.matmul(for_queries(qkv.queries), transpose(for_keys(qkv.keys)), attention.scale, scores, Write::replace);
    apply_cap(scores, attention.cap);
  }

  Tensor scores_in(int64_t count) const {
    thread_local AlignedBuffer buffer;
    return matrix_in(buffer, count, first + count - first_key);
  }
  Tensor for_queries(const Tensor& head) const { return head.row_range(first, scores.rows); }
  Tensor for_keys(const Tensor& head) const { return head.row_range(first_key, scores.columns); }

  /// Clears the scores of the keys that a query does not see, and returns the others.
  Row visible(int64_t row) const {
    const int64_t end = first + row + 1 - first_key;
    const int64_t begin = std::max<int64_t>(0, end - window);
    row_of(scores, row).head(begin).setZero();
    row_of(scores, row).tail(scores.columns - end).setZero();
    return {scores.row<float>(row) + begin, end - begin};
  }

  int64_t first;
  int64_t window;
  int64_t first_key;
  Tensor scores;
};

}  // namespace

void CpuBackend::attend(const Attention& attention) {
  for_each_head(attention.positions, attention.heads.query_heads, [&](Sequence sequence, int64_t head) {
    const Qkv qkv(attention.qkv, attention.heads, sequence, head);
    const Tensor output = head_of(attention.output, attention.heads, sequence, head);
    float* log_sum_exp = attention.log_sum_exp.row<float>(head) + sequence.first;
    for (int64_t first = 0; first < sequence.length; first += block_rows) {
      const ScoreBlock block(*this, attention, qkv, first);
      const Tensor& scores = block.scores;
      for (int64_t row = 0; row < scores.rows; ++row)
        log_sum_exp[first + row] = softmax(block.visible(row), sink_of(attention, head));
      matmul(scores, block.for_keys(qkv.values), 1, block.for_queries(output), Write::replace);
    }
  });
}

// These matmuls are too small for oneDNN.
void CpuDecoding::attend(const Attention& attention, const DecodedRows& rows, const SequenceCache& cache) {
  using Columns = Eigen::Map<Eigen::MatrixXf, Eigen::Unaligned, Eigen::OuterStride<>>;
  const HeadShape& heads = attention.heads;
  for_each_row((rows.count() - rows.prompt_rows) * heads.query_heads, [&](int64_t task) {
    thread_local AlignedBuffer buffer;
    const int64_t token = rows.prompt_rows + task / heads.query_heads;
    const int64_t head = task % heads.query_heads;
    const int64_t seen = std::min<int64_t>(rows.lengths.row<int32_t>()[token], cache.capacity);
    const auto cached = [&](int64_t first_head) {
      return Columns(
          cache.rows.row<float>(cache_row(cache, rows, token, 0)) + (first_head + head / heads.group()) * heads.size,
          heads.size, seen, Eigen::OuterStride<>(cache.rows.stride));
    };
    const auto own = [&](const Tensor& tensor) {
      return Row(tensor.row<float>(token) + head * heads.size, heads.size);
    };
    const Tensor scores = matrix_in(buffer, 1, seen);
    row_of(scores, 0).matrix().noalias() = attention.scale * (cached(0).transpose() * own(attention.qkv).matrix());
    apply_cap(scores, attention.cap);
    softmax(row_of(scores, 0), sink_of(attention, head));
    own(attention.output).matrix().noalias() = cached(heads.key_heads) * row_of(scores, 0).matrix();
  });
  for (int64_t row = rows.count(); row < attention.output.rows; ++row) row_of(attention.output, row).setZero();
}

void CpuBackend::attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  const HeadShape& heads = attention.heads;
  // Each query head gets key and value gradients of its own, so that no two tasks write to one place.
  const int64_t tokens = attention.qkv.rows;
  const Tensor by_head = matrix_in(key_value_gradients_, 2 * tokens * heads.query_heads, heads.size);
  for_each_head(attention.positions, attention.heads.query_heads, [&](Sequence sequence, int64_t head) {
    thread_local AlignedBuffer buffer;
    const Qkv qkv(attention.qkv, heads, sequence, head);
    const Tensor output = head_of(attention.output, heads, sequence, head);
    const Tensor output_gradient = head_of(gradients.output, heads, sequence, head);
    const Tensor query_gradient = head_of(gradients.qkv, heads, sequence, head);
    const Tensor key_gradient = by_head.row_range(head * tokens + sequence.first, sequence.length);
    const Tensor value_gradient =
        by_head.row_range((heads.query_heads + head) * tokens + sequence.first, sequence.length);
    const float* log_sum_exp = attention.log_sum_exp.row<float>(head) + sequence.first;
    zero(key_gradient);
    zero(value_gradient);
    for (int64_t first = 0; first < sequence.length; first += block_rows) {
      const ScoreBlock block(*this, attention, qkv, first);
      const Tensor& weights = block.scores;
      const Tensor incoming = block.for_queries(output_gradient);
      const Tensor score_gradient = matrix_in(buffer, weights.rows, weights.columns);
      matmul(incoming, transpose(block.for_keys(qkv.values)), 1, score_gradient, Write::replace);
      for (int64_t row = 0; row < weights.rows; ++row) {
        Row gradient = row_of(score_gradient, row);
        gradient -= (row_of(incoming, row) * row_of(output, first + row)).sum();
        if (attention.cap > 0) gradient *= 1 - (row_of(weights, row) / attention.cap).square();
        Row visible = block.visible(row);
        visible = (visible - log_sum_exp[first + row]).exp();
        gradient *= row_of(weights, row) * attention.scale;
      }
      matmul(transpose(weights), incoming, 1, block.for_keys(value_gradient), Write::add);
      matmul(transpose(score_gradient), block.for_queries(qkv.queries), 1, block.for_keys(key_gradient), Write::add);
      matmul(score_gradient, block.for_keys(qkv.keys), 1, block.for_queries(query_gradient), Write::replace);
    }
  });
  for_each_row(tokens, [&](int64_t row) {
    for (int64_t head = 0; head < 2 * int64_t{heads.key_heads}; ++head) {
      Row sum(gradients.qkv.row<float>(row) + heads.query_width() + head * heads.size, heads.size);
      sum.setZero();
      for (int member = 0; member < heads.group(); ++member)
        sum += row_of(by_head, (head * heads.group() + member) * tokens + row);
    }
  });
}

}  // namespace pptrain::cpu
