// The one pass over a matmul's input: the Hadamard transform and int8's rounding, LoRA's thin matmuls and, backward,
// the gradient of B. A block starts from its last tile, which the kernel before has most likely left in the L2 cache.

#include "partial_sums.hpp"
#include "strips.cuh"

namespace pptrain::cuda {
namespace {

constexpr int input_strip_width = 2 * strip_width;
constexpr int warp_tiles = input_strip_width / strip_warps / 16;  // of 16 columns, in the thin matmuls
constexpr size_t most_segments = 4;

/// Columns with one factor. Strips start anew at each segment. Forward, all segments are the whole row, and each is a
/// group of ranks.
struct Segment {
  int first_column = 0;
  int columns = 0;
  int first_strip = INT32_MAX;
  int ranks = 0;
  Pitched<const Half> factor{};
  Pitched<const Half> forward_low{};
  DropoutMask mask{};
};

struct InputJob {
  int first_row;
  int end_row;
  int hadamard_size;
  Pitched<const Half> values;
  Pitched<int8_t> codes;
  Rows<const float> absmax;
  Rows<const float> norm_weight;
  Rows<const uint32_t> token_keys;
  Segment segments[most_segments];
  Rows<float> low_parts{};       ///< [strips, groups x rows x 16]
  Rows<float> gradient_parts{};  ///< [bands, columns x 16]
};

template <bool f16, int group_count, Direction direction, bool has_masks = false>
struct InputShape {
  static constexpr bool is_f16 = f16;
  static constexpr int groups = group_count;
  static constexpr int held_groups = groups > 0 ? groups : 1;
  static constexpr bool backward = direction == Direction::backward;
  static constexpr bool masked = has_masks;
  static constexpr bool folds_norm = !backward && !is_f16;
  static constexpr int stages = is_f16 ? 2 : 3;  // for sm_75's 64 KiB
  /// With two copies of the warps' shares, a tile needs one barrier instead of two.
  static constexpr int share_copies = groups == 1 ? 2 : 1;

  struct Stage {
    Half values[strip_rows][input_strip_width + vector_size];
    Half forward_low[strip_rows][backward ? group_ranks + vector_size : vector_size];
    float absmax[strip_rows];
    uint32_t token_keys[strip_rows];
  };
  /// A warp's share of a tile's thin matmuls, as [rank / 8][row][8].
  using Share = float4[held_groups * strip_rows * group_ranks / 4];
  struct Memory {
    Stage ring[stages];
    Share shares[share_copies][strip_warps];
  };
};

/// Clears what the mask drops of an MMA's left operand, which starts at `column`. One draw covers the pairs of two
/// lanes, so neighbours each make one and trade halves.
PPTRAIN_DEVICE void mask_operand(uint32_t (&operand)[4], const DropoutMask& mask, const uint32_t (&keys)[2],
                                 int column) {
  const bool odd = lane() % 2 == 1;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const uint64_t drawn = mask.draw(keys[side], column / DropoutMask::group + lane() % 4 / 2 + (odd ? 2 : 0));
    const auto low = static_cast<uint32_t>(drawn);
    const auto high = static_cast<uint32_t>(drawn >> 32U);
    const uint32_t traded = __shfl_xor_sync(all_lanes, odd ? low : high, 1);
    const auto kept = [&](uint32_t pair) {
      return (mask.keeps(pair, 0) ? 0xffffU : 0) | (mask.keeps(pair, 1) ? 0xffff0000U : 0);
    };
    operand[side] &= kept(odd ? traded : low);
    operand[2 + side] &= kept(odd ? high : traded);
  }
}

/// A thread's part in its block's strip.
template <class Shape>
class InputStrip {
  using Stage = typename Shape::Stage;
  using Stored = Packed<Shape::is_f16>;
  static constexpr int blocks = input_strip_width / strip_width;
  static constexpr int own_rows = strip_rows / strip_warps;

 public:
  explicit PPTRAIN_DEVICE InputStrip(const InputJob& job) : job_(job), segment_(job.segments[0]) {
    const auto strip = static_cast<int>(blockIdx.x);
#pragma unroll
    for (size_t i = 1; i < most_segments; ++i) {
      if (Shape::backward && strip >= job.segments[i].first_strip) segment_ = job.segments[i];
    }
    skipped_ = (strip - segment_.first_strip) * input_strip_width;
    count_ = segment_.columns - skipped_;
    // A narrow last strip repeats its columns against factors of zero, so that the loop has no conditions.
#pragma unroll
    for (int block = 0; block < blocks; ++block)
      columns_[block] = first_column() + (block * strip_width + lane() * vector_size) % count_;
    choose_list();
    const int row = warp() / 2 * (job.end_row - job.first_row) + lane() / 2;
    if (warp() < 2 * Shape::groups)
      low_parts_ = &job.low_parts[blockIdx.x][row * group_ranks + warp() % 2 * 8 + lane() % 2 * 4];
  }

  PPTRAIN_DEVICE void fetch(Stage& stage, int top) const {
    if (top >= job_.first_row) {
#pragma unroll
      for (int i = 0; i < own_rows * blocks; ++i)
        start_copy(&own_vector(stage, i), job_.values.at(top + own_row(i), columns_[i % blocks]));
      if (list_) start_copy(reinterpret_cast<char*>(&stage) + list_place_, ptx::row_address(list_, top, list_pitch_));
    }
    end_copy_group();
  }

  PPTRAIN_DEVICE void load_constants() {
#pragma unroll
    for (int group = 0; group < Shape::groups; ++group)
      load_factor(group, Shape::backward ? segment_ : job_.segments[group]);
    if constexpr (Shape::folds_norm) {
#pragma unroll
      for (int block = 0; block < blocks; ++block) weights_[block] = folded_weight(job_.norm_weight, columns_[block]);
    }
  }

  PPTRAIN_DEVICE void write_codes(Stage& stage, int top, const Hadamard& hadamard) const {
    if (!job_.codes.data) return;
    Stored values[own_rows * blocks];
    float factors[own_rows];
#pragma unroll
    for (int i = 0; i < own_rows * blocks; ++i) {
      values[i] = Stored::from(&own_vector(stage, i));
      if (i % blocks == 0)
        factors[i / blocks] = input_levels * ptx::reciprocal(fmaxf(stage.absmax[own_row(i)], 1e-30F));
    }
#pragma unroll
    for (int i = 0; i < own_rows * blocks; ++i) {
      if constexpr (Shape::folds_norm) values[i] = values[i] * weights_[i % blocks];
      *reinterpret_cast<uint2*>(job_.codes.at(top + own_row(i), columns_[i % blocks])) =
          int8_codes(hadamard(values[i].words), factors[i / blocks]);
    }
  }

  /// Over the warp's columns of the tile.
  PPTRAIN_DEVICE void multiply(const Stage& stage, typename Shape::Share& share) {
    float low[2 * Shape::held_groups][4] = {};
    const uint32_t keys[] = {stage.token_keys[lane() / 4], stage.token_keys[lane() / 4 + 8]};
#pragma unroll
    for (int tile = 0; tile < warp_tiles; ++tile) {
      uint32_t values[4];
      ptx::load_matrices(values, &stage.values[lane() % 16][warp_column(tile) + lane() / 16 * 8]);
#pragma unroll
      for (int group = 0; group < Shape::groups; ++group) {
        uint32_t operand[] = {values[0], values[1], values[2], values[3]};
        if (Shape::masked) mask_operand(operand, job_.segments[group].mask, keys, skipped_ + warp_column(tile));
#pragma unroll
        for (int i = 2 * group; i < 2 * group + 2; ++i)
          mma<Shape::is_f16>(low[i], operand, factors_[tile][i][0], factors_[tile][i][1]);
      }
    }
    if constexpr (Shape::backward) {
      uint32_t transposed[warp_tiles][4];
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) load_transposed(transposed[tile], stage.values, warp_column(tile));
      gradient_.add(transposed, stage.forward_low, 0);
    }
#pragma unroll
    for (int i = 0; i < 4 * Shape::groups; ++i)
      reinterpret_cast<float2*>(share)[i * warp_size + lane()] = {low[i / 2][i % 2 * 2], low[i / 2][i % 2 * 2 + 1]};
  }

  /// A warp for each eight ranks.
  PPTRAIN_DEVICE void add_shares(const typename Shape::Share (&shares)[strip_warps], int top) const {
    if (warp() >= 2 * Shape::groups) return;
    float4 sum = shares[0][threadIdx.x];
#pragma unroll
    for (int other = 1; other < strip_warps; ++other) {
      const float4 share = shares[other][threadIdx.x];
      sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
    }
    *static_cast<float4*>(ptx::row_address(low_parts_, top - job_.first_row, group_ranks * sizeof(float))) = sum;
  }

  PPTRAIN_DEVICE void write_gradient() const {
    const int first = (first_column() + warp_column(0)) * group_ranks;
    gradient_.write(&job_.gradient_parts[blockIdx.y][first], count_ - warp_column(0));
  }

 private:
  static PPTRAIN_DEVICE int own_row(int i) { return warp() + i / blocks * strip_warps; }
  static PPTRAIN_DEVICE Half& own_vector(Stage& stage, int i) {
    return stage.values[own_row(i)][i % blocks * strip_width + lane() * vector_size];
  }
  static PPTRAIN_DEVICE int warp_column(int tile) { return (warp() * warp_tiles + tile) * 16; }
  PPTRAIN_DEVICE int first_column() const { return segment_.first_column + skipped_; }

  /// The block's last threads also fetch 16 bytes each of what else belongs to a tile's rows.
  PPTRAIN_DEVICE void choose_list() {
    const auto choose = [&](const void* source, uint32_t pitch, size_t place) {
      list_ = static_cast<const char*>(source);
      list_pitch_ = pitch;
      list_place_ = static_cast<uint32_t>(place);
    };
    const size_t part = lane() % 4;
    const size_t rank = lane() % 2 * size_t{8};
    if (warp() == strip_warps - 1 && lane() < 4 && job_.codes.data)
      choose(job_.absmax.data + 4 * part, sizeof(float), offsetof(Stage, absmax) + 16 * part);
    if (Shape::masked && warp() == strip_warps - 2 && lane() < 4)
      choose(job_.token_keys.data + 4 * part, sizeof(uint32_t), offsetof(Stage, token_keys) + 16 * part);
    if (Shape::backward && warp() == strip_warps - 2 && static_cast<int>(rank) < segment_.ranks) {
      choose(segment_.forward_low.at(lane() / 2, rank), segment_.forward_low.pitch,
             offsetof(Stage, forward_low) + lane() / 2 * sizeof(Stage::forward_low[0]) + rank * sizeof(Half));
    }
  }

  /// A folded norm's weight is multiplied into the factor, which spares the loop that work.
  PPTRAIN_DEVICE void load_factor(int group, const Segment& segment) {
#pragma unroll
    for (int i = 0; i < 2 * warp_tiles; ++i) {
      const int first = warp_column(0) + 8 * i;
      const int ranks = first < count_ ? segment.ranks : 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t& pair = factors_[i / 2][2 * group + half][i % 2];
        pair = ptx::transpose(
            factor_pair(segment.factor, ranks, skipped_ + first + lane() / 4, 8 * half + lane() % 4 * 2));
        if (!Shape::folds_norm || !job_.norm_weight.data || ranks == 0) continue;
        const float* weights = &job_.norm_weight[0][skipped_ + first + lane() % 4 * 2];
        pair = ptx::multiply_pairs<Shape::is_f16>(pair, pack(weights[0], weights[1], Shape::is_f16));
      }
    }
  }

  const InputJob& job_;
  Segment segment_;
  int skipped_;  ///< the segment's columns before this strip
  int count_;    ///< and those from here on
  uint32_t columns_[blocks];
  float* low_parts_ = nullptr;  ///< for the first tile
  const char* list_ = nullptr;
  uint32_t list_pitch_ = 0;
  uint32_t list_place_ = 0;
  uint32_t factors_[warp_tiles][2 * Shape::held_groups][2];
  Packed<false> weights_[blocks];
  ColumnSums<warp_tiles, Shape::is_f16> gradient_;
};

template <class Shape>
__global__ void __launch_bounds__(strip_threads, Shape::masked ? 1 : 2) prepare_input_kernel(const InputJob job) {
  if (!Shape::is_f16 && ptx::is_turing()) return;  // it has no bf16
  constexpr int stages = Shape::stages;
  auto& memory = shared_block<typename Shape::Memory>();
  InputStrip<Shape> strip(job);
  const auto step = static_cast<int>(strip_rows * gridDim.y);
  const int last = job.end_row - strip_rows * static_cast<int>(1 + blockIdx.y);
#pragma unroll
  for (int stage = 0; stage < stages - 1; ++stage) strip.fetch(memory.ring[stage], last - stage * step);
  strip.load_constants();
  const Hadamard hadamard(job.hadamard_size, Shape::is_f16);

  constexpr int other = Shape::share_copies - 1;
  int top = last;
  int copy = 0;
  for (int stage = 0, free_stage = stages - 1; top >= job.first_row; top -= step) {
    await_copy_groups<stages - 2>();
    __syncthreads();
    strip.fetch(memory.ring[free_stage], top - (stages - 1) * step);
    if (other > 0 && top != last) strip.add_shares(memory.shares[other - copy], top + step);
    strip.write_codes(memory.ring[stage], top, hadamard);
    if constexpr (Shape::groups > 0) strip.multiply(memory.ring[stage], memory.shares[copy][warp()]);
    if constexpr (Shape::groups > 1) {
      __syncthreads();
      strip.add_shares(memory.shares[0], top);
    }
    free_stage = stage;
    stage = stage == stages - 1 ? 0 : stage + 1;
    copy = other - copy;
  }
  if constexpr (other > 0) {
    __syncthreads();
    strip.add_shares(memory.shares[other - copy], top + step);
  }
  if constexpr (Shape::backward) strip.write_gradient();
}

struct InputKernel {
  void (*function)(InputJob);
  size_t shared_bytes;
  int groups;
};

template <class Shape>
constexpr InputKernel input_kernel{prepare_input_kernel<Shape>, sizeof(typename Shape::Memory), Shape::groups};

template <bool is_f16, bool masked>
InputKernel forward_kernel(size_t groups) {
  if (groups == 1) return input_kernel<InputShape<is_f16, 1, Direction::forward, masked>>;
  if (groups == 2) return input_kernel<InputShape<is_f16, 2, Direction::forward, masked>>;
  return input_kernel<InputShape<is_f16, 3, Direction::forward, masked>>;
}

/// The segments of a row, with the thin matmul of each, if it has one.
struct InputPlan {
  InputKernel kernel;
  std::vector<ThinMatmul> segments;
};

/// Columns that only need their codes.
ThinMatmul without_factor(int64_t first, int64_t end) { return {{nullptr, DType::f32, end - first, 0, 0}, {}, first}; }

std::optional<InputPlan> forward_plan(const InputPreparation& preparation, bool is_f16) {
  const auto groups = rank_groups(preparation.thin_matmuls, [](const ThinMatmul& thin, const auto& ranks) {
    return ThinMatmul{ranks(thin.factor), ranks(thin.result), 0, thin.mask};
  });
  const bool masked = preparation.thin_matmuls[0].mask.probability > 0;
  if (!groups || (masked && is_f16)) return std::nullopt;
  const auto choose = is_f16   ? forward_kernel<true, false>
                      : masked ? forward_kernel<false, true>
                               : forward_kernel<false, false>;
  return InputPlan{choose(groups->size()), *groups};
}

std::optional<InputPlan> backward_plan(const InputPreparation& preparation, bool is_f16) {
  InputPlan plan{is_f16 ? input_kernel<InputShape<true, 1, Direction::backward>>
                        : input_kernel<InputShape<false, 1, Direction::backward>>,
                 {}};
  const int64_t coded = preparation.codes.columns;
  int64_t end = 0;
  for (const ThinMatmul& thin : preparation.thin_matmuls) {
    const bool splits_transform = coded > 0 && (thin.first_column | thin.factor.rows) % hadamard_size(coded) != 0;
    if (thin.factor.columns > group_ranks || splits_transform) return std::nullopt;
    if (coded > 0 && end < thin.first_column) plan.segments.push_back(without_factor(end, thin.first_column));
    plan.segments.push_back(thin);
    end = thin.first_column + thin.factor.rows;
  }
  if (end < coded) plan.segments.push_back(without_factor(end, coded));
  return plan.segments.size() <= most_segments ? std::optional(plan) : std::nullopt;
}

void run_plan(const CudaBackend& backend, const MatmulInput& input, const InputPreparation& preparation,
              const InputPlan& plan) {
  const bool backward =
      std::ranges::any_of(plan.segments, [](const ThinMatmul& thin) { return !thin.forward_low.empty(); });
  const int64_t rows = input.values.rows;
  InputJob job{0,
               0,
               hadamard_size(preparation.codes.empty() ? strip_width : input.values.columns),
               input.values,
               preparation.codes,
               input.absmax,
               input.folded_norm.weight,
               preparation.dropout.token_keys,
               {}};
  int64_t strips = 0;
  for (size_t i = 0; i < plan.segments.size(); ++i) {
    const ThinMatmul& thin = plan.segments[i];
    if (!backward) strips = 0;
    job.segments[i] = {static_cast<int>(thin.first_column),
                       static_cast<int>(thin.factor.rows),
                       static_cast<int>(strips),
                       static_cast<int>(thin.factor.columns),
                       thin.factor,
                       thin.forward_low,
                       thin.mask};
    strips += divide_up(thin.factor.rows, input_strip_width);
  }
  const auto bands_of = [&](int64_t count) {
    return bands_for(backend.gpu(), count, strips, 2, static_cast<int64_t>(plan.kernel.shared_bytes), 1);
  };
  PartsWorkspace workspace(backend);
  const Tensor all_gradient_parts = workspace.take(backward ? bands_of(rows) : 0, input.values.columns * group_ranks);
  const int64_t at_once = workspace.rows_at_once(rows, strips * plan.kernel.groups * group_ranks);
  for (int64_t first = 0; first < rows; first += at_once) {
    const int64_t count = std::min(at_once, rows - first);
    const int64_t bands = std::min(bands_of(rows), count / strip_rows);
    const Tensor gradient_parts = all_gradient_parts.top(backward ? bands : 0);
    const Tensor low_parts = PartsWorkspace(workspace).take(strips, plan.kernel.groups * count * group_ranks);
    job.first_row = static_cast<int>(first);
    job.end_row = static_cast<int>(first + count);
    job.low_parts = low_parts;
    job.gradient_parts = gradient_parts;
    launch(plan.kernel.function,
           {"preparing an input", backend.stream(), dim3(strips, bands), strip_threads, plan.kernel.shared_bytes}, job);

    PartialSums sums{.scale = preparation.scale};
    if (!input.inverse_rms.empty()) {
      sums.row_factors = input.inverse_rms.column_range(first, count);
      sums.row_factors_copy = preparation.saved_inverse_rms.column_range(first, count);
      sums.absmax = input.absmax.column_range(first, count);
    }
    for (int64_t i = 0; i < std::ssize(plan.segments); ++i) {
      const ThinMatmul& thin = plan.segments[i];
      if (thin.factor.empty()) continue;
      sums.matrices.push_back(
          {low_parts.row_range(job.segments[i].first_strip, divide_up(thin.factor.rows, input_strip_width))
               .column_range(backward ? 0 : i * count * group_ranks, count * group_ranks),
           thin.result.row_range(first, count)});
      if (!backward) continue;
      sums.matrices.push_back(
          {gradient_parts.column_range(thin.first_column * group_ranks, thin.factor.rows * group_ranks),
           thin.factor_gradient});
    }
    add_partial_sums(sums, backend.stream());
  }
}

}  // namespace

void CudaBackend::prepare_input(const MatmulInput& input, const InputPreparation& preparation) {
  const bool is_f16 = input.values.type == DType::f16;
  if (!preparation.thin_matmuls.empty()) {
    const bool forward = preparation.thin_matmuls[0].forward_low.empty();
    if (const auto plan = (forward ? forward_plan : backward_plan)(preparation, is_f16))
      return run_plan(*this, input, preparation, *plan);
    expect(input.inverse_rms.empty(), "few ranks under a folded norm");
    run_thin_matmuls(input.values, preparation);
  }
  if (preparation.codes.empty()) return;
  run_plan(*this, input, preparation,
           {is_f16 ? input_kernel<InputShape<true, 0, Direction::forward>>
                   : input_kernel<InputShape<false, 0, Direction::forward>>,
            {without_factor(0, input.values.columns)}});
}

}  // namespace pptrain::cuda
