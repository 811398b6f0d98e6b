#pragma once

#include <optional>

#include "pptrain/model/cost.hpp"
#include "pptrain/model/head_codes.hpp"
#include "pptrain/model/norm.hpp"
#include "pptrain/model/pass.hpp"
#include "pptrain/model/token_rows.hpp"

namespace pptrain {

/// Where the gradient of the loss goes, and the weight of one target in it.
struct LossGradient {
  Tensor hidden;
  float scale = 0;
  std::span<const float> weights;  ///< if each target has a further factor
};

/// The final norm, the head and the loss, on target tokens only and in chunks, so that full logits never exist.
class Head {
 public:
  static constexpr int64_t chunk_tokens = 512;

  explicit Head(const Placement& place);

  void load(const Loader& loader) const;
  /// Adds the targets' losses to `total`. The backward pass follows each chunk at once, while its logits exist.
  void run(const Pass& pass, const Tensor& hidden, std::span<const int32_t> target_rows,
           std::span<const int32_t> target_labels, const Tensor& total,
           const std::optional<LossGradient>& gradient) const;
  /// Of the last run's targets. It waits for the device.
  std::vector<float> losses(Backend& backend, int64_t targets) const;
  /// Of at most `chunk_tokens` rows, before the cap. They are wider than the vocabulary, and last until the next call.
  Tensor logits(const Pass& pass, const Tensor& hidden, const Tensor& rows) const;
  /// Of `run` with a gradient.
  Costs cost(const CostBasis& basis) const;

 private:
  /// For a chunk of `rows`.
  Tensor normalize(Backend& backend, const Tensor& hidden, const Tensor& rows) const;
  void exact_matmul(Backend& backend, Direction direction, const Tensor& input, const Tensor& result) const;
  void matmul(const Pass& pass, Direction direction, const Tensor& input, const Tensor& result) const;
  /// Null unless the pass's adapter trains some.
  const HeadRows* trained_rows_in(const Pass& pass) const;
  /// These two include the rows that the pass's adapter trains.
  void find_logits(const Pass& pass, const Tensor& normalized, const Tensor& logits) const;
  /// Replaces `normalized` by its gradient.
  void logits_backward(const Pass& pass, const Tensor& logits_gradient, const Tensor& normalized) const;

  size_t matmul_;  ///< in an Int8Choice
  int vocabulary_;
  float logit_scale_;
  float logit_cap_;
  NormWeights norm_;
  Tensor weights_;         ///< [vocabulary rounded up with zeros, hidden]
  Tensor rows_;            ///< [1, tokens] i32
  Tensor labels_;          ///< [1, tokens] i32
  Tensor losses_;          ///< [1, tokens] f32
  Tensor target_weights_;  ///< [1, tokens] f32
  Tensor picked_;          ///< [chunk, hidden]
  Tensor normalized_;      ///< [chunk, hidden]
  Tensor logits_;          ///< [chunk, the weights' rows]
  std::optional<HeadCodes> codes_;
  std::map<size_t, HeadRows> trained_rows_;  ///< by adapter, for those that have any
};

}  // namespace pptrain
