// Chooses each token's experts, and sorts the choices by expert.

#include "experts_rows.cuh"

namespace pptrain::cuda {
namespace {

struct RouterArguments {
  RouterArguments(const Router& router, const Tensor& all_logits)
      : logits(all_logits),
        bias(router.bias),
        choice_bias(router.choice_bias),
        expert_scales(router.expert_scales),
        scale(router.scale),
        sigmoid_scores(router.sigmoid_scores),
        normalizes(router.normalizes) {}

  Rows<const float> logits;
  Rows<const float> bias;
  Rows<const float> choice_bias;
  Rows<const float> expert_scales;
  float scale;
  bool sigmoid_scores;
  bool normalizes;
};

/// One token's. The whole warp makes it, and lane i looks after the token's choice i.
class TokenScores {
 public:
  PPTRAIN_DEVICE TokenScores(const RouterArguments& router, int token, int experts)
      : router_(router), logits_(router.logits[token].address) {
    if (router.sigmoid_scores) return;
    for (int expert = lane(); expert < experts; expert += warp_size) largest_ = Max()(largest_, logit(expert));
    largest_ = reduce_lanes<warp_size>(largest_, Max());
    for (int expert = lane(); expert < experts; expert += warp_size) sum_ += exponential(logit(expert) - largest_);
    sum_ = reduce_lanes<warp_size>(sum_, Sum());
  }

  PPTRAIN_DEVICE float score(int expert) const {
    return router_.sigmoid_scores ? logistic(logit(expert)) : __fdividef(exponential(logit(expert) - largest_), sum_);
  }
  /// Different for each expert, and the larger the better it is.
  PPTRAIN_DEVICE uint64_t rank(int expert) const {
    const float merit = router_.choice_bias.data ? score(expert) + router_.choice_bias.data[expert] : logit(expert);
    return uint64_t{choice_key(merit)} << 32U | ~static_cast<uint32_t>(expert);
  }
  /// The score of the lane's choice, divided by the sum of the chosen ones if the router does that.
  PPTRAIN_DEVICE float share(int expert, bool has_choice) const {
    const float own = has_choice ? score(expert) : 0;
    const float sum = reduce_lanes<warp_size>(own, Sum()) + smallest_score_sum;
    return router_.normalizes ? __fdividef(own, sum) : own;
  }

 private:
  PPTRAIN_DEVICE float logit(int expert) const {
    return logits_[expert] + (router_.bias.data ? router_.bias.data[expert] : 0);
  }

  const RouterArguments& router_;
  const float* logits_;
  float largest_ = -INFINITY;
  float sum_ = 0;
};

/// The lane's choice.
PPTRAIN_DEVICE int choose_expert(const TokenScores& scores, const RoutingLists& routing) {
  uint64_t previous = ~uint64_t{0};
  int own = 0;
  for (int choice = 0; choice < routing.chosen; ++choice) {
    uint64_t best = 0;
    for (int expert = lane(); expert < routing.experts; expert += warp_size) {
      const uint64_t rank = scores.rank(expert);
      if (choice == 0 || rank < previous) best = Max()(best, rank);
    }
    previous = reduce_lanes<warp_size>(best, Max());
    if (choice == lane()) own = static_cast<int>(~static_cast<uint32_t>(previous));
  }
  return own;
}

__global__ void choose_experts_kernel(RouterArguments router, Choices choices, RoutingLists routing) {
  const int token = RowWarps::row();
  if (token >= routing.tokens) return;
  const TokenScores scores(router, token, routing.experts);
  const bool has_choice = lane() < routing.chosen;
  const int own =
      choices == Choices::make ? choose_expert(scores, routing) : routing.choices[token][has_choice ? lane() : 0];
  const float weight = scores.share(own, has_choice) * router.scale;
  if (!has_choice) return;
  routing.choices[token][lane()] = own;
  routing.choice_weights[token][lane()] = router.expert_scales.data ? weight * router.expert_scales.data[own] : weight;
}

constexpr int sorting_warps = 16;

struct ChoiceCounts {
  int lower;  ///< of the experts before the block's
  int own;
};

/// A block for each expert counts the choices before its own, and then lists its own. A warp takes a run of them.
__global__ void __launch_bounds__(sorting_warps* warp_size) sort_choices_kernel(RoutingLists routing) {
  const auto expert = static_cast<int>(blockIdx.x);
  const int run = (routing.rows() + sorting_warps - 1) / sorting_warps;
  const int end = Min()((warp() + 1) * run, routing.rows());
  ChoiceCounts counts{};
#pragma unroll 4
  for (int i = warp() * run + lane(); i < end; i += warp_size) {
    counts.lower += routing.choices.data[i] < expert ? 1 : 0;
    counts.own += routing.choices.data[i] == expert ? 1 : 0;
  }
  auto* by_warp = shared_memory<ChoiceCounts>();
  counts = {reduce_lanes<warp_size>(counts.lower, Sum()), reduce_lanes<warp_size>(counts.own, Sum())};
  if (lane() == 0) by_warp[warp()] = counts;
  __syncthreads();
  int first_row = 0;
  int rows = 0;
  int rows_of_earlier_warps = 0;
  for (int other = 0; other < sorting_warps; ++other) {
    if (other == warp()) rows_of_earlier_warps = rows;
    first_row += by_warp[other].lower;
    rows += by_warp[other].own;
  }

  int next_row = first_row + rows_of_earlier_warps;
  for (int first = warp() * run; first < end; first += warp_size) {
    const int i = first + lane();
    const bool is_own = i < end && routing.choices.data[i] == expert;
    const uint32_t votes = __ballot_sync(all_lanes, is_own);
    const int row = next_row + __popc(votes & ((1U << lane()) - 1));
    next_row += __popc(votes);
    if (!is_own) continue;
    routing.choice_rows.data[i] = row;
    routing.row_tokens[row] = i / routing.chosen;
    routing.row_experts[row] = expert;
    routing.row_weights[row] = routing.choice_weights.data[i];
  }

  if (threadIdx.x == 0) routing.first_rows[expert + 1] = first_row + rows;
  if (threadIdx.x == 0 && expert == 0) routing.first_rows[0] = 0;
  const int first_place = RowTile::first_place(expert, first_row);
  const int places = RowTile::first_place(expert + 1, first_row + rows) - first_place;
  for (auto tile = static_cast<int>(threadIdx.x); tile < places; tile += sorting_warps * warp_size) {
    const int before = tile * Routing::tile_rows;
    routing.tiles[first_place + tile] = {expert, first_row + before,
                                         Max()(0, Min()(rows - before, int{Routing::tile_rows}))};
  }
}

struct ArrivingGradients {
  Rows<const float> by_row;
  Rows<const float> bias;
  Rows<const Half> sum;
  int columns;  ///< of the sum
};

/// The gradient of the weight of the lane's choice.
PPTRAIN_DEVICE float weight_gradient(const RoutingLists& routing, const ArrivingGradients& gradients, int token) {
  float gradient = lane() < routing.chosen ? gradients.by_row.data[routing.choice_rows[token][lane()]] : 0;
  for (int choice = 0; gradients.bias.data && choice < routing.chosen; ++choice) {
    const Place<const float> bias = gradients.bias[routing.choices[token][choice]];
    float dot = 0;
    RowWarps::for_columns(gradients.columns, [&](int column) {
      dot += sum_of(load(bias + column) * load(gradients.sum[token] + column));
    });
    dot = reduce_lanes<warp_size>(dot, Sum());
    if (choice == lane()) gradient += dot;
  }
  return gradient;
}

/// It goes by the gradients of the logarithms of weights and scores, in which all factors drop out.
__global__ void route_backward_kernel(RouterArguments router, RoutingLists routing, ArrivingGradients gradients,
                                      Rows<Half> logit_gradients, int columns) {
  const int token = RowWarps::row();
  if (token >= routing.tokens) return;
  const TokenScores scores(router, token, routing.experts);
  const bool has_choice = lane() < routing.chosen;
  const int own = has_choice ? routing.choices[token][lane()] : 0;
  const float of_weight =
      weight_gradient(routing, gradients, token) * (has_choice ? routing.choice_weights[token][lane()] : 0);
  const float sum = reduce_lanes<warp_size>(of_weight, Sum());
  const float share = scores.share(own, has_choice);

  // Only a softmax whose chosen scores are not normalized depends on the other experts.
  const bool reaches_all = !router.sigmoid_scores && !router.normalizes;
  for (int expert = lane(); expert < columns; expert += warp_size)
    store_one(logit_gradients[token] + expert,
              reaches_all && expert < routing.experts ? -sum * scores.score(expert) : 0);
  __syncwarp();
  if (!has_choice) return;
  const float gradient = router.sigmoid_scores && !router.normalizes ? of_weight : of_weight - sum * share;
  store_one(logit_gradients[token] + own, router.sigmoid_scores ? gradient * (1 - scores.score(own)) : gradient);
}

}  // namespace

void CudaExperts::route(const Router& router, const Tensor& logits, Choices choices, const Routing& routing) {
  static_assert(most_chosen_experts <= warp_size);
  launch(choose_experts_kernel, RowWarps::shape("choosing experts", backend_.stream(), routing.tokens()),
         {router, logits}, choices, routing);
  launch(sort_choices_kernel,
         {"sorting by expert", backend_.stream(), static_cast<unsigned>(routing.experts()), sorting_warps * warp_size,
          sorting_warps * sizeof(ChoiceCounts)},
         routing);
}

void CudaExperts::route_backward(const Router& router, const Tensor& logits, const Routing& routing,
                                 const WeightGradients& gradients, const Tensor& logit_gradients) {
  launch(route_backward_kernel, RowWarps::shape("routing backward", backend_.stream(), routing.tokens()),
         {router, logits}, routing,
         {gradients.by_row, gradients.bias, gradients.sum, static_cast<int>(gradients.sum.columns)}, logit_gradients,
         static_cast<int>(logit_gradients.columns));
}

}  // namespace pptrain::cuda
