#pragma once

// How a strip kernel reads an Epilogue. LoRA's deltas are computed on the tensor cores, where a warp has 32 columns of
// all 16 rows. They pass through shared memory to the elementwise work, where a warp has all columns of a row.
//
// The columns are dealt out to a warp's four MMAs so that each lane ends up with one whole vector in each of two rows.

#include "strips.cuh"

namespace pptrain::cuda {

constexpr int warp_columns = strip_width / strip_warps;

/// Which strip a block has, in each of the `results` parts that lie side by side in the matmul's result.
struct StripPlace {
  int columns;  ///< of one part

  static PPTRAIN_DEVICE int first_column() { return static_cast<int>(blockIdx.x) * strip_width; }
  /// Of the lane's vector in the elementwise work.
  static PPTRAIN_DEVICE int column() { return first_column() + lane() * vector_size; }
  /// Of the lane's vectors of the deltas, and the column that it supplies to MMA number `part`.
  static PPTRAIN_DEVICE int delta_column() { return first_column() + warp() * warp_columns + lane() % 4 * vector_size; }
  static PPTRAIN_DEVICE int supplied_column(int part) {
    return first_column() + warp() * warp_columns + lane() / 8 * vector_size + 2 * part + lane() / 4 % 2;
  }
};

/// One row of a strip of the raw result. Vectors trade places, so that reading two in a row meets no bank conflict.
struct RawStrip {
  uint4 vectors[strip_width * sizeof(int32_t) / sizeof(uint4)];

  static PPTRAIN_DEVICE int place_of(int index) { return index ^ (index >> 3 & 1); }
  /// `count` columns exist.
  PPTRAIN_DEVICE void fetch(const Pitched<const int32_t>& accumulators, int row, int first_column, int count) {
    const int32_t* own = accumulators.at(row, first_column + 4 * lane());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int skipped = half * strip_width / 2;
      if (skipped + 4 * lane() < count) start_copy(&vectors[half * warp_size + place_of(lane())], own + skipped);
    }
  }
  PPTRAIN_DEVICE Vector accumulators() const {
    const uint4 low = vectors[place_of(2 * lane())];
    const uint4 high = vectors[place_of(2 * lane() + 1)];
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return make_vector([&](int i) { return static_cast<float>(static_cast<int32_t>(words[i])); });
  }
};

/// A lane's part of a tile's deltas.
struct DeltaVectors {
  float parts[4][4] = {};

  PPTRAIN_DEVICE Vector side(int index) const {
    return make_vector([&](int i) { return parts[i / 2][2 * index + i % 2]; });
  }
  PPTRAIN_DEVICE void add_kept(const DeltaVectors& other, int index, uint32_t bits) {
#pragma unroll
    for (int i = 0; i < vector_size; ++i) {
      if ((bits >> i & 1U) != 0) parts[i / 2][2 * index + i % 2] += other.parts[i / 2][2 * index + i % 2];
    }
  }
};

struct DeviceDelta {
  DeviceDelta() = default;
  explicit DeviceDelta(const LoraDelta& delta)
      : low(delta.low),
        factor(delta.factor),
        first_column(static_cast<int>(delta.first_column)),
        end_column(static_cast<int>(delta.first_column + delta.factor.rows)),
        ranks(static_cast<int>(delta.factor.columns)),
        mask(delta.mask) {}

  PPTRAIN_DEVICE bool covers(int column) const { return column >= first_column && column < end_column; }

  Pitched<const Half> low;
  Pitched<const Half> factor;
  int first_column = 0;
  int end_column = 0;
  int ranks = 0;
  DropoutMask mask;
};

struct DeviceEpilogue {
  DeviceEpilogue(const Epilogue& epilogue, const std::vector<LoraDelta>& all_deltas)
      : values(epilogue.accumulators.empty() ? epilogue.values : Tensor{}),
        accumulators(epilogue.accumulators),
        column_absmax(epilogue.column_absmax),
        bias(epilogue.bias),
        unit(epilogue.unit) {
    expect(all_deltas.size() <= most_deltas, "few deltas");
    for (size_t i = 0; i < all_deltas.size(); ++i) deltas[i] = DeviceDelta(all_deltas[i]);
  }

  Pitched<const Half> values;
  Pitched<const int32_t> accumulators;
  Rows<const float> column_absmax;
  Rows<const float> bias;
  float unit;
  DeviceDelta deltas[most_deltas];
};

/// For operations that read no matmul's result.
template <bool f16, bool edge, int blocks = 4>
struct NoReader {
  static constexpr bool is_f16 = f16;
  static constexpr bool has_edge = edge;  ///< the last strip may be narrower
  static constexpr int results = 0;
  static constexpr int groups = 0;
  static constexpr int stages = 2;
  static constexpr int blocks_per_processor = blocks;
  struct Memory {};

  PPTRAIN_DEVICE NoReader(const DeviceEpilogue& /*epilogue*/, StripPlace /*place*/, Memory& /*memory*/) {}
  PPTRAIN_DEVICE void load_constants() {}
  PPTRAIN_DEVICE void fetch_tile(int /*turn*/, int /*top*/) const {}
};

/// The usual case: int8's accumulators in whole strips, no bias, and so few ranks that the factors stay in registers.
/// Forward, a strip has one group of ranks. Backward it has all groups, and also sums the gradients of their factors.
template <int result_count, int group_count = 1, bool masked = false>
class ThinReader {
  static constexpr int terms = result_count * group_count;

 public:
  static constexpr bool is_f16 = false;
  static constexpr bool has_edge = false;
  static constexpr int results = result_count;
  static constexpr int groups = group_count;
  static constexpr int stages = 2;
  static constexpr int blocks_per_processor = groups == 3 || (masked && groups > 1) ? 1 : 2;
  /// The gradients read a tile's `low` after its stage is being fetched again.
  static constexpr int turns = stages + 1;
  struct Memory {
    Half low[turns][strip_rows][terms * group_ranks + vector_size];
    uint32_t kept[masked ? groups : 1][strip_warps][strip_rows];  ///< a bit for each of the warp's columns
  };

  PPTRAIN_DEVICE ThinReader(const DeviceEpilogue& epilogue, StripPlace place, Memory& memory)
      : epilogue_(epilogue), place_(place), memory_(memory) {
    // A warp fetches each term's `low`. Ranks that do not exist stay zero.
#pragma unroll
    for (int term = 0; term < terms; ++term) {
      const DeviceDelta delta = delta_of(term);
      if (warp() != term || lane() % 2 * 8 >= delta.ranks) continue;
      low_ = reinterpret_cast<const char*>(delta.low.at(lane() / 2, lane() % 2 * 8));
      low_pitch_ = delta.low.pitch;
    }
    for (int turn = 0; turn < turns && !low_ && warp() < terms; ++turn) store_bits(own_low(turn), {});
  }

  PPTRAIN_DEVICE void load_constants() {
#pragma unroll
    for (int term = 0; term < terms; ++term) {
      const DeviceDelta delta = delta_of(term);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = StripPlace::supplied_column(i / 2) + term / groups * place_.columns - delta.first_column;
        factors_[term][i / 2][i % 2] = factor_pair(delta.factor, delta.ranks, row, i % 2 * 8 + lane() % 4 * 2);
      }
    }
#pragma unroll
    for (int result = 0; result < results; ++result)
      scales_[result] =
          load(epilogue_.column_absmax[0] + (StripPlace::column() + result * place_.columns)) * epilogue_.unit;
  }

  PPTRAIN_DEVICE void fetch_row(RawStrip& strip, int result, int row) const {
    strip.fetch(epilogue_.accumulators, row, StripPlace::first_column() + result * place_.columns, strip_width);
  }
  PPTRAIN_DEVICE void fetch_tile(int turn, int top) const {
    if (low_) start_copy(own_low(turn), ptx::row_address(low_, top, low_pitch_));
  }

  PPTRAIN_DEVICE DeltaVectors deltas(int result, int turn, int /*top*/, const uint32_t (&keys)[2]) const {
    DeltaVectors sum;
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int term = result * groups + group;
      uint32_t low[4];
      ptx::load_matrices(low, &memory_.low[turn][lane() % 16][term * group_ranks + lane() / 16 * 8]);
      DeltaVectors own;
#pragma unroll
      for (int part = 0; part < 4; ++part)
        mma<false>((masked ? own : sum).parts[part], low, factors_[term][part][0], factors_[term][part][1]);
#pragma unroll
      for (int side = 0; side < (masked ? 2 : 0); ++side) {
        const uint32_t bits = kept_bits(epilogue_.deltas[group].mask, keys[side], StripPlace::delta_column());
        sum.add_kept(own, side, bits);
        reinterpret_cast<uint8_t*>(&memory_.kept[group][warp()][lane() / 4 + 8 * side])[lane() % 4] = bits;
      }
    }
    return sum;
  }

  PPTRAIN_DEVICE Vector value(const RawStrip& strip, int result, float row_absmax, const Vector& delta) const {
    return strip.accumulators() * row_absmax * scales_[result] + delta;
  }

  template <int pitch>
  PPTRAIN_DEVICE void add_gradients(const Half (&forward_input)[strip_rows][pitch], int turn) {
    uint32_t transposed[2][4];
    load_transposed(transposed[0], forward_input, warp() * warp_columns);
    load_transposed(transposed[1], forward_input, warp() * warp_columns + 16);
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      uint32_t operand[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) operand[i / 4][i % 4] = transposed[i / 4][i % 4] & kept_pair(group, i);
      gradients_[group].add(operand, memory_.low[turn], group * group_ranks);
    }
  }

  /// As [group][column][16].
  PPTRAIN_DEVICE void write_gradients(float* parts) const {
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int first = (group * place_.columns + StripPlace::first_column() + warp() * warp_columns) * group_ranks;
      gradients_[group].write(parts + first, warp_columns);
    }
  }

 private:
  PPTRAIN_DEVICE DeviceDelta delta_of(int term) const {
    DeviceDelta found = epilogue_.deltas[groups > 1 ? term : 0];
    if (groups > 1) return found;
    found.ranks = 0;
#pragma unroll
    for (const DeviceDelta& delta : epilogue_.deltas) {
      if (delta.covers(StripPlace::first_column() + term * place_.columns)) found = delta;
    }
    return found;
  }
  PPTRAIN_DEVICE Half* own_low(int turn) const {
    return &memory_.low[turn][lane() / 2][warp() * group_ranks + lane() % 2 * 8];
  }

  /// The mask for register `i` of the two transposed tiles, which holds one column of two rows.
  PPTRAIN_DEVICE uint32_t kept_pair(int group, int i) const {
    if (!masked) return ~0U;
    const uint2 rows = reinterpret_cast<const uint2&>(memory_.kept[group][warp()][i / 2 % 2 * 8 + lane() % 4 * 2]);
    // The shift makes the column's bit the sign of its byte, and that fills half a word.
    const int shift = 7 - lane() / 4;
    return ptx::permute_bytes(rows.x << shift, rows.y << shift, 0xcc88 + 0x1111 * (i / 4 * 2 + i % 2));
  }

  const DeviceEpilogue& epilogue_;
  StripPlace place_;
  Memory& memory_;
  const char* low_ = nullptr;
  uint32_t low_pitch_ = 0;
  uint32_t factors_[terms][4][2];
  Vector scales_[results];
  ColumnSums<2, false> gradients_[groups];
};

/// Any epilogue. It reads LoRA's factors for each tile anew, from the L1 cache, and leaves their gradients to the
/// library.
template <int result_count, bool f16>
class GeneralReader {
 public:
  static constexpr bool is_f16 = f16;
  static constexpr bool has_edge = true;
  static constexpr int results = result_count;
  static constexpr int groups = 0;
  static constexpr int stages = is_f16 ? 1 : 2;  // for sm_75's 64 KiB
  static constexpr int blocks_per_processor = 2;
  struct Memory {};

  PPTRAIN_DEVICE GeneralReader(const DeviceEpilogue& epilogue, StripPlace place, Memory& /*memory*/)
      : epilogue_(epilogue), place_(place) {}

  PPTRAIN_DEVICE void load_constants() {
    if (StripPlace::column() >= place_.columns) return;
#pragma unroll
    for (int result = 0; result < results; ++result) {
      const int column = StripPlace::column() + result * place_.columns;
      if (epilogue_.accumulators.data) scales_[result] = load(epilogue_.column_absmax[0] + column) * epilogue_.unit;
      if (epilogue_.bias.data) biases_[result] = load(epilogue_.bias[0] + column);
    }
  }

  PPTRAIN_DEVICE void fetch_row(RawStrip& strip, int result, int row) const {
    const int skipped = result * place_.columns;
    if (epilogue_.accumulators.data) {
      strip.fetch(epilogue_.accumulators, row, StripPlace::first_column() + skipped,
                  place_.columns - StripPlace::first_column());
    } else if (StripPlace::column() < place_.columns) {
      start_copy(&strip.vectors[lane()], epilogue_.values.at(row, StripPlace::column() + skipped));
    }
  }
  PPTRAIN_DEVICE void fetch_tile(int /*turn*/, int /*top*/) const {}

  PPTRAIN_DEVICE DeltaVectors deltas(int result, int /*turn*/, int top, const uint32_t (&keys)[2]) const {
    DeltaVectors sum;
    const int skipped = result * place_.columns;
    const int first = StripPlace::first_column() + warp() * warp_columns + skipped;
#pragma unroll 1
    for (const DeviceDelta& delta : epilogue_.deltas) {
      if (first + warp_columns <= delta.first_column || first >= delta.end_column) continue;
      const DeltaVectors own = multiply(delta, top, skipped);
#pragma unroll
      for (int side = 0; side < 2; ++side)
        sum.add_kept(
            own, side,
            delta.mask.probability > 0 ? kept_bits(delta.mask, keys[side], StripPlace::delta_column() + skipped) : ~0U);
    }
    return sum;
  }

  PPTRAIN_DEVICE Vector value(const RawStrip& strip, int result, float row_absmax, const Vector& delta) const {
    const Vector frozen = epilogue_.accumulators.data ? strip.accumulators() * row_absmax * scales_[result]
                                                      : Packed<is_f16>::from(&strip.vectors[lane()]).widened();
    return frozen + biases_[result] + delta;
  }

 private:
  static PPTRAIN_DEVICE DeltaVectors multiply(const DeviceDelta& delta, int top, int skipped) {
    DeltaVectors product;
    const bool supplies = delta.covers(StripPlace::supplied_column(0) + skipped);
    const int supplied = StripPlace::supplied_column(0) + skipped - delta.first_column;
#pragma unroll 1
    for (int first_rank = 0; first_rank < delta.ranks; first_rank += 2 * group_ranks) {
      // The order of a sum's terms is free, so a lane takes eight neighbouring ranks from both matrices.
      const int rank = first_rank + lane() % 4 * vector_size;
      const auto eight = [&](const Pitched<const Half>& matrix, int row, bool exists) {
        return exists && rank < delta.ranks ? load_bits(matrix.at(row, rank)) : uint4{};
      };
      const uint4 upper = eight(delta.low, top + lane() / 4, true);
      const uint4 lower = eight(delta.low, top + lane() / 4 + 8, true);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const uint4 factor = eight(delta.factor, supplied + 2 * part, supplies);
        mma<is_f16>(product.parts[part], {upper.x, lower.x, upper.y, lower.y}, factor.x, factor.y);
        mma<is_f16>(product.parts[part], {upper.z, lower.z, upper.w, lower.w}, factor.z, factor.w);
      }
    }
    return product;
  }

  const DeviceEpilogue& epilogue_;
  StripPlace place_;
  Vector scales_[results] = {};
  Vector biases_[results] = {};
};

/// The deltas in groups of ranks, if a ThinReader with at most `most_groups` can take the epilogue of `results` parts.
inline std::optional<std::vector<LoraDelta>> thin_deltas(const Epilogue& epilogue, int results,
                                                         size_t most_groups = 1) {
  auto groups = rank_groups(epilogue.deltas, [](const LoraDelta& delta, const auto& ranks) {
    return LoraDelta{ranks(delta.low), ranks(delta.factor), delta.first_column, delta.mask,
                     ranks(delta.factor_gradient)};
  });
  if (!groups || epilogue.values.type != DType::bf16 || epilogue.accumulators.empty() || !epilogue.bias.empty() ||
      epilogue.values.columns / results % strip_width != 0)
    return std::nullopt;
  if (epilogue.has_factor_gradients()) return groups->size() <= most_groups ? groups : std::nullopt;
  int64_t end = 0;
  for (const LoraDelta& delta : *groups) {
    if (delta.first_column < end || (delta.first_column | delta.factor.rows) % strip_width != 0 ||
        delta.mask.probability > 0)
      return std::nullopt;
    end = delta.first_column + delta.factor.rows;
  }
  return groups;
}

inline bool has_masks(const Epilogue& epilogue) {
  return !epilogue.deltas.empty() && epilogue.deltas[0].mask.probability > 0;
}

}  // namespace pptrain::cuda
