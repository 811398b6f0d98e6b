#pragma once

// The chunked rule multiplies small matrices, often transposed and often triangular. So it works on fragments of
// 16 x 16 in a warp's registers, and a matrix in memory is a grid of them: (i, j) starts at row 16 i and column 16 j.

#include "delta_rule_heads.cuh"

namespace pptrain::cuda::delta {

constexpr int chunk_tokens = DeltaRuleShape::gpu_chunk_tokens;
constexpr int edge = 16;
constexpr int chunk_fragments = chunk_tokens / edge;
constexpr int head_fragments = head_size / edge;

/// The part of a list with a value for each token that belongs to fragment i.
template <class T>
PPTRAIN_DEVICE T* in_fragment(T* by_token, int i) {
  const int first = edge * i;
  return by_token + first;
}

/// A fragment in bf16, as mma takes it on the left and on the right.
struct alignas(16) Left {
  uint32_t pairs[4];
};
struct Right {
  uint32_t pairs[4];
};

/// A fragment in fp32. A lane has eight of its values.
struct Fragment {
  static constexpr int own = 8;

  Fragment() = default;
  PPTRAIN_DEVICE explicit Fragment(const Left& rounded) {
#pragma unroll
    for (int n = 0; n < own; ++n) {
      (*this)[n] = __uint_as_float(n % 2 == 0 ? rounded.pairs[n / 2] << 16U : rounded.pairs[n / 2] & 0xffff0000U);
    }
  }

  /// Which of the lane's two rows value n lies in.
  static PPTRAIN_DEVICE int side(int n) { return n / 2 % 2; }
  static PPTRAIN_DEVICE int row(int n) { return lane() / 4 + 8 * side(n); }
  static PPTRAIN_DEVICE int column(int n) { return lane() % 4 * 2 + (n % 2 + n / 4 * 8); }
  PPTRAIN_DEVICE float& operator[](int n) { return values[n / 4][n % 4]; }
  PPTRAIN_DEVICE float operator[](int n) const { return values[n / 4][n % 4]; }

  PPTRAIN_DEVICE void add_product(const Left& a, const Right& b) {
    mma<false>(values[0], a.pairs, b.pairs[0], b.pairs[1]);
    mma<false>(values[1], a.pairs, b.pairs[2], b.pairs[3]);
  }
  PPTRAIN_DEVICE void scale(float factor) {
#pragma unroll
    for (int n = 0; n < own; ++n) (*this)[n] *= factor;
  }
  PPTRAIN_DEVICE Fragment with_columns_scaled(const float* factors, float common = 1) const {
    Fragment scaled;
#pragma unroll
    for (int n = 0; n < own; n += 2) {
      const float2 two = *reinterpret_cast<const float2*>(factors + column(n));
      scaled[n] = (*this)[n] * (common * two.x);
      scaled[n + 1] = (*this)[n + 1] * (common * two.y);
    }
    return scaled;
  }
  PPTRAIN_DEVICE Fragment operator-(const Fragment& other) const {
    Fragment difference;
#pragma unroll
    for (int n = 0; n < own; ++n) difference[n] = (*this)[n] - other[n];
    return difference;
  }

  PPTRAIN_DEVICE uint32_t pair(int index) const { return pack((*this)[2 * index], (*this)[2 * index + 1], false); }
  PPTRAIN_DEVICE Left rounded() const { return {pair(0), pair(1), pair(2), pair(3)}; }
  /// What `rounded` has lost.
  PPTRAIN_DEVICE Left remainder() const { return (*this - Fragment(rounded())).rounded(); }

  float values[2][4] = {};
};

/// Transposes the 8 x 8 matrix in each register, by a product with the identity.
template <class Operand>
PPTRAIN_DEVICE Operand with_quarters_transposed(const Right& quarters) {
  const auto one_if_diagonal = [](int n) { return Fragment::row(n) == Fragment::column(n) ? 1.0F : 0.0F; };
  const uint32_t identity = pack(one_if_diagonal(0), one_if_diagonal(1), false);
  Fragment product;
  product.add_product({identity, 0, 0, identity}, quarters);
  return {product.pair(0), product.pair(1), product.pair(2), product.pair(3)};
}
PPTRAIN_DEVICE Right to_right(const Left& x) {
  return with_quarters_transposed<Right>({x.pairs[0], x.pairs[1], x.pairs[2], x.pairs[3]});
}
PPTRAIN_DEVICE Left transposed(const Fragment& x) {
  return with_quarters_transposed<Left>({x.pair(0), x.pair(2), x.pair(1), x.pair(3)});
}

/// A matrix in bf16. `Order::index(i, j, row, half)` finds the vector with half a row of a fragment.
template <class Order>
struct FragmentMatrix {
  /// Each loads from shared memory.
  PPTRAIN_DEVICE Left left(int i, int j) const { return load<Left, false>(down_first(i, j)); }
  PPTRAIN_DEVICE Right right(int i, int j) const { return load<Right, true>(down_first(i, j)); }
  PPTRAIN_DEVICE Left left_transposed(int i, int j) const { return load<Left, true>(across_first(i, j)); }
  PPTRAIN_DEVICE Right right_transposed(int i, int j) const { return load<Right, false>(across_first(i, j)); }

  PPTRAIN_DEVICE void set(int i, int j, const Left& x) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      reinterpret_cast<uint32_t*>(&vectors[Order::index(i, j, Fragment::row(2 * n), n / 2)])[lane() % 4] = x.pairs[n];
    }
  }

  uint4 vectors[Order::fragments * warp_size];

 private:
  static PPTRAIN_DEVICE int down_first(int i, int j) { return Order::index(i, j, lane() % edge, lane() / edge); }
  static PPTRAIN_DEVICE int across_first(int i, int j) {
    return Order::index(i, j, lane() % 8 + lane() / edge * 8, lane() / 8 % 2);
  }

  template <class Operand, bool transposes_quarters>
  PPTRAIN_DEVICE Operand load(int index) const {
    Operand operand;
    if constexpr (transposes_quarters) {
      ptx::load_matrices_transposed(operand.pairs, &vectors[index]);
    } else {
      ptx::load_matrices(operand.pairs, &vectors[index]);
    }
    return operand;
  }
};

/// Row after row. Vectors trade places within a row, so that ldmatrix meets no bank conflict.
template <int columns>
struct SwizzledRows {
  static constexpr int per_row = columns / vector_size;
  static constexpr int fragments = chunk_fragments * columns / edge;

  /// The second term is a constant offset.
  static PPTRAIN_DEVICE int index(int i, int j, int row, int half) {
    return (row * per_row + ((j % 4 * 2 + half) ^ row % 8)) + (i * edge * per_row + j / 4 * 8);
  }
};

/// Some columns of a chunk's rows, in shared memory.
template <int columns>
struct ChunkTile : FragmentMatrix<SwizzledRows<columns>> {
  /// A block of `threads` calls them. A thread stores the same vectors that it loads.
  template <int threads>
  PPTRAIN_DEVICE void start_loading(const Half* first, int stride) {
    for_own_vectors<threads>(first, stride, [&](uint4& vector, const Half* from) { ptx::copy_async(&vector, from); });
  }
  template <int threads>
  PPTRAIN_DEVICE void store(Half* first, int stride) {
    for_own_vectors<threads>(first, stride, [&](const uint4& vector, Half* to) { store_bits(to, vector); });
  }

 private:
  template <int threads, class T, class Body>
  PPTRAIN_DEVICE void for_own_vectors(T* global, int stride, const Body& body) {
    constexpr int per_row = SwizzledRows<columns>::per_row;
    constexpr int step = threads / per_row;
    static_assert(step % 8 == 0, "a thread's rows must be swizzled alike");
    const auto index = static_cast<int>(threadIdx.x % per_row);
    const auto row = static_cast<int>(threadIdx.x % threads / per_row);
    uint4* own = &this->vectors[row * per_row + (index ^ row % 8)];
    global += row * stride + index * vector_size;
#pragma unroll
    for (int first = 0; first < chunk_tokens; first += step)
      body(own[int64_t{first} * per_row], global + int64_t{first} * stride);
  }
};

/// Fragment after fragment, so that global memory can have the order of shared memory. Each quarter fills 128 bytes.
template <int rows, bool is_lower_triangle>
struct PackedFragments {
  static constexpr int fragments = is_lower_triangle ? rows * (rows + 1) / 2 : rows * chunk_fragments;

  static PPTRAIN_DEVICE int index(int i, int j, int row, int half) {
    return ((is_lower_triangle ? i * (i + 1) / 2 : i * chunk_fragments) + j) * warp_size + half * edge + row;
  }
};

/// [tokens, tokens], up to the fragments on the diagonal.
using Triangle = FragmentMatrix<PackedFragments<chunk_fragments, true>>;

/// A block of `threads` calls it.
template <int threads, class T>
PPTRAIN_DEVICE void start_copying(T& shared, const T& global) {
  constexpr unsigned count = sizeof(T) / sizeof(uint4);
  const unsigned own = threadIdx.x % threads;
  uint4* to = reinterpret_cast<uint4*>(&shared) + own;
  const uint4* from = reinterpret_cast<const uint4*>(&global) + own;
#pragma unroll
  for (unsigned first = 0; first < count; first += threads) {
    if (first + own < count) ptx::copy_async(to + first, from + first);
  }
}

}  // namespace pptrain::cuda::delta
