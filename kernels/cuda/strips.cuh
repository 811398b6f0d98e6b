#pragma once

// What the kernels between the GEMMs share. A block owns a strip of columns, and takes every gridDim.y-th tile of 16
// rows in it. So whatever belongs to a column, such as LoRA's factors, stays in registers.

#include <optional>

#include "cuda_backend.hpp"
#include "hadamard.cuh"

namespace pptrain::cuda {

constexpr int strip_rows = 16;
constexpr int strip_warps = 8;
constexpr int strip_threads = strip_warps * warp_size;

/// A tensor whose rows cost one instruction to find.
template <class T>
struct Pitched {
  Pitched(const Tensor& tensor = {}) : data(Rows<T>(tensor).data), pitch(tensor.stride * sizeof(T)) {}

  PPTRAIN_DEVICE T* at(uint32_t row, uint32_t column) const {
    return static_cast<T*>(ptx::row_address(data + column, row, pitch));
  }

  T* data;  ///< null for an empty tensor
  uint32_t pitch;
};

/// A vector as it is stored.
template <bool is_f16>
struct Packed {
  Pairs words;

  static PPTRAIN_DEVICE Packed from(const void* address) {
    const uint4 bits = load_bits(address);
    return {{bits.x, bits.y, bits.z, bits.w}};
  }
  static PPTRAIN_DEVICE Packed of(const Vector& v) {
    const auto pair = [&](int i) { return ptx::opaque(pack(v[i], v[i + 1], is_f16)); };
    return {{pair(0), pair(2), pair(4), pair(6)}};
  }
  PPTRAIN_DEVICE void store_at(void* address) const { store_bits(address, {words[0], words[1], words[2], words[3]}); }
  PPTRAIN_DEVICE Vector widened() const {
    return make_vector([&](int i) {
      if constexpr (is_f16) return widen(words[i / 2] >> (16 * (i % 2)), true);
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16U : words[i / 2] & 0xffff0000U);
    });
  }
  PPTRAIN_DEVICE Packed operator*(const Packed& other) const {
    Packed product;
#pragma unroll
    for (int i = 0; i < vector_size / 2; ++i) product.words[i] = ptx::multiply_pairs<is_f16>(words[i], other.words[i]);
    return product;
  }
};

/// A folded norm's weight for the vector at `column`, or ones.
PPTRAIN_DEVICE Packed<false> folded_weight(const Rows<const float>& weight, uint32_t column) {
  return Packed<false>::of(weight.data ? load(weight[0] + column) : make_vector([](int /*i*/) { return 1.0F; }));
}

/// Through a shuffle, or the compiler derives the address anew at each use, from a slow special register.
template <class T>
PPTRAIN_DEVICE T& shared_block() {
  return *static_cast<T*>(ptx::shared_pointer(__shfl_sync(all_lanes, ptx::shared_address(shared_memory<T>()), 0)));
}

// sm_75 has no asynchronous copies, so it copies at once.

PPTRAIN_DEVICE void start_copy(void* shared, const void* global) {
  ptx::is_turing() ? store_bits(shared, load_bits(global)) : ptx::copy_async(shared, global);
}
PPTRAIN_DEVICE void start_word_copy(uint32_t* shared, const uint32_t* global) {
  ptx::is_turing() ? void(*shared = *global) : ptx::copy_word_async(shared, global);
}
PPTRAIN_DEVICE void end_copy_group() {
  if (!ptx::is_turing()) ptx::commit_copies();
}
template <int pending>
PPTRAIN_DEVICE void await_copy_groups() {
  if (!ptx::is_turing()) ptx::wait_for_groups<pending>();
}

/// x^T of a tile's 16 rows and 16 of its columns, as an MMA's left operand.
template <int pitch>
PPTRAIN_DEVICE void load_transposed(uint32_t (&operand)[4], const Half (&x)[strip_rows][pitch], int first_column) {
  ptx::load_matrices_transposed(operand, &x[lane() % 8 + lane() / 16 * 8][first_column + lane() / 8 % 2 * 8]);
}

/// x^T low over all tiles of a block, for 16 x `tiles` columns of x and one group of ranks: a factor's gradient.
template <int tiles, bool is_f16>
class ColumnSums {
 public:
  template <int pitch>
  PPTRAIN_DEVICE void add(const uint32_t (&transposed)[tiles][4], const Half (&low)[strip_rows][pitch],
                          int first_rank) {
    uint32_t ranks[4];
    ptx::load_matrices_transposed(ranks, &low[lane() % 16][first_rank + lane() / 16 * 8]);
#pragma unroll
    for (int i = 0; i < 2 * tiles; ++i)
      mma<is_f16>(sums_[i / 2][i % 2], transposed[i / 2], ranks[(i % 2) << 1], ranks[i % 2 * 2 + 1]);
  }

  /// A row of 16 ranks for each of the first `count` columns.
  PPTRAIN_DEVICE void write(float* parts, int count) const {
#pragma unroll
    for (int i = 0; i < 4 * tiles; ++i) {
      const int column = i / 2 * 8 + lane() / 4;
      const int place = column * group_ranks + i % 2 * 8 + lane() % 4 * 2;
      const float* pair = &sums_[i / 4][i % 2][i & 2];
      if (column < count) reinterpret_cast<float2&>(parts[place]) = {pair[0], pair[1]};
    }
  }

 private:
  float sums_[tiles][2][4] = {};
};

/// Two neighbouring ranks of a factor's row, or zeros past its ranks.
PPTRAIN_DEVICE uint32_t factor_pair(const Pitched<const Half>& factor, int ranks, int row, int rank) {
  return rank < ranks ? *reinterpret_cast<const uint32_t*>(factor.at(row, rank)) : 0;
}

/// The ranks of `all` in groups, or none if the kernels cannot hold that many. `ranks_of` cuts out one group.
template <class Thin, class RanksOf>
std::optional<std::vector<Thin>> rank_groups(const std::vector<Thin>& all, const RanksOf& ranks_of) {
  std::vector<Thin> groups;
  for (const Thin& thin : all) {
    for (int64_t first = 0; first < thin.factor.columns; first += group_ranks) {
      const int64_t count = std::min<int64_t>(group_ranks, thin.factor.columns - first);
      groups.push_back(ranks_of(
          thin, [&](const Tensor& matrix) { return matrix.empty() ? matrix : matrix.column_range(first, count); }));
    }
  }
  return groups.size() <= most_deltas ? std::optional(groups) : std::nullopt;
}

/// How many blocks share each strip's tiles, so that the grid fills the card `waves` times.
inline int64_t bands_for(const Gpu& gpu, int64_t rows, int64_t strips, int most_blocks, int64_t block_bytes,
                         int waves) {
  expect(rows % strip_rows == 0, "whole tiles");
  // The driver keeps 1 KiB for each block.
  const int64_t resident =
      std::clamp<int64_t>(gpu.shared_bytes_per_processor / (block_bytes + kibibyte), 1, most_blocks);
  const int64_t tiles = rows / strip_rows;
  return divide_up(tiles, divide_up(tiles, std::max<int64_t>(1, waves * resident * gpu.processors / strips)));
}

/// Deals out the backend's workspace for partial sums.
class PartsWorkspace {
 public:
  explicit PartsWorkspace(const CudaBackend& backend) : free_(backend.workspace()) {}

  Tensor take(int64_t rows, int64_t columns) {
    const Tensor parts = free_.reshaped(rows, columns);
    const int64_t used = round_up(parts.count(), 4);
    free_ = free_.column_range(used, free_.columns - used);
    return parts;
  }
  /// Rows pass in runs of this many, if each needs `per_row` of what is left.
  int64_t rows_at_once(int64_t rows, int64_t per_row) const {
    return even_share(rows, free_.columns / std::max<int64_t>(per_row, 1) / strip_rows * strip_rows, strip_rows);
  }

 private:
  Tensor free_;
};

}  // namespace pptrain::cuda
