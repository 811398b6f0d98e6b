#pragma once

// What a warp of an attention kernel does with tiles. It keeps some rows, queries or keys, and the other side streams
// past them through shared memory, as in FlashAttention-2.

#include "attention_input.cuh"

namespace pptrain::cuda {

/// What is fixed at compile time. Heads that are narrower than `width` are filled up with zeros.
template <int tile_width, bool f16, bool cap>
struct HeadKind {
  static constexpr int width = tile_width;
  static constexpr int row_bytes = 2 * width;
  static constexpr int parts = 1;  ///< the warps of a team, which each take `width` columns of the same rows
  static constexpr bool is_f16 = f16;
  static constexpr bool is_capped = cap;
  /// fp16 is for sm_75, so its tiles are smaller on every card.
  static constexpr int most_shared_bytes = (is_f16 ? 64 : 99) * 1024;

  /// Saves compiling bf16 for sm_75, which never runs it.
  static PPTRAIN_DEVICE bool runs_here() { return is_f16 || !ptx::is_turing(); }
};

/// No warp has the registers for the sums of a head of 512.
struct WideHead : HeadKind<128, false, false> {
  static constexpr int row_bytes = 2 * wide_head_size;
  static constexpr int parts = wide_head_size / width;
};

/// Calls `visit` with the HeadKind. No model caps heads of 64, so they need no kernels of their own.
template <class Visitor>
void visit_head_kind(const Attention& attention, const Visitor& visit) {
  const int size = attention.heads.size;
  const auto with_type = [&](auto type) {
    constexpr bool is_f16 = decltype(type)::value;
    if (attention.cap != 0) {
      return size <= 128 ? visit(HeadKind<128, is_f16, true>()) : visit(HeadKind<256, is_f16, true>());
    }
    if (size <= 64) return visit(HeadKind<64, is_f16, false>());
    size <= 128 ? visit(HeadKind<128, is_f16, false>()) : visit(HeadKind<256, is_f16, false>());
  };
  attention.qkv.type == DType::f16 ? with_type(std::true_type()) : with_type(std::false_type());
}

constexpr int fragment_rows = 16;
constexpr int vector_bytes = 16;

/// Tells the compiler that all lanes hold the same value, so that it may take a uniform register.
PPTRAIN_DEVICE int uniform(int value) { return __shfl_sync(all_lanes, value, 0); }

PPTRAIN_DEVICE uint32_t start_of_shared() { return ptx::shared_address(shared_memory<char>()); }
template <class T>
PPTRAIN_DEVICE T& in_shared(uint32_t address) {
  return *static_cast<T*>(ptx::shared_pointer(address));
}

// sm_75 copies through registers, and has nothing to wait for.

PPTRAIN_DEVICE void start_copy(uint32_t to, const void* from, bool exists = true) {
  if (ptx::is_turing()) {
    in_shared<uint4>(to) = exists ? load_bits(from) : uint4{};
  } else {
    ptx::copy_async_or_zero(to, from, exists);
  }
}
PPTRAIN_DEVICE void commit_copies() {
  if (!ptx::is_turing()) ptx::commit_copies();
}
template <int pending = 0>
PPTRAIN_DEVICE void await_copies() {
  if (!ptx::is_turing()) ptx::wait_for_groups<pending>();
}

/// The low or the high value of a packed pair.
template <bool is_f16>
PPTRAIN_DEVICE float half_of(uint32_t pair, int high) {
  if (is_f16) return widen(pair >> (16 * high), true);
  return __uint_as_float(high == 0 ? pair << 16U : pair & 0xffff0000U);
}

/// One head of a tensor, from some token on.
template <class T>
struct HeadRows {
  PPTRAIN_DEVICE HeadRows(const Rows<T>& tensor, int token, int head, int head_size)
      : stride(static_cast<unsigned>(tensor.stride)),
        size(head_size),
        data(tensor.data + (uint64_t{static_cast<unsigned>(token)} * stride + static_cast<unsigned>(head * size))) {}

  PPTRAIN_DEVICE HeadRows from_column(unsigned column) const {
    HeadRows rest = *this;
    rest.data += column;
    return rest;
  }

  unsigned stride;
  int size;
  T* data;
};

/// Rows of one head in shared memory, at a multiple of 128 bytes. Vectors trade places within a row, so that ldmatrix
/// meets no bank conflict.
template <class Kind>
struct HeadTile {
  uint32_t address;

  PPTRAIN_DEVICE uint32_t vector(int row, int index) const {
    return address + (row * Kind::row_bytes + (index ^ (row & 7)) * vector_bytes);
  }

  /// Each group of `threads` neighbours loads a tile.
  template <int rows, int threads>
  PPTRAIN_DEVICE void start_loading(const HeadRows<const Half>& source) const {
    constexpr int step = threads / 8;
    static_assert(rows % step == 0);
    const auto own_row = static_cast<int>(threadIdx.x % threads / 8);
    const auto index = static_cast<int>(threadIdx.x % 8);
    const Half* from = source.data + (own_row * source.stride + index * vector_size);
#pragma unroll
    for (int row = 0; row < rows; row += step) {
#pragma unroll
      for (int column = 0; column < Kind::width; column += 64) {
        start_copy((vector(own_row, index) ^ (row % 8 * vector_bytes)) + row * Kind::row_bytes + 2 * column,
                   from + static_cast<uint64_t>(row) * source.stride + column,
                   column + index * vector_size < source.size);
      }
    }
  }

  /// Each loads the 16 x 16 fragment at a row and column, as a factor of mma. A right factor fills two of them.
  PPTRAIN_DEVICE void load_left(uint32_t (&a)[4], int row, int column) const {
    ptx::load_matrices(a, moved(vector(lane() % 16, lane() / 16), row, column));
  }
  PPTRAIN_DEVICE void load_right(uint32_t (&b)[4], int row, int column) const {
    ptx::load_matrices_transposed(b, moved(vector(lane() % 16, lane() / 16), row, column));
  }
  PPTRAIN_DEVICE void load_right_transposed(uint32_t (&b)[4], int row, int column) const {
    ptx::load_matrices(b, moved(vector(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2), row, column));
  }

 private:
  /// In this form, four registers and constant offsets reach the whole tile.
  static PPTRAIN_DEVICE const void* moved(uint32_t in_first_fragment, int row, int column) {
    return ptx::shared_pointer((in_first_fragment ^ (column % 64 * 2)) + column / 64 * 128 + row * Kind::row_bytes);
  }
};

/// Two teams load 16 rows of two wide heads, one tile behind the other. Each warp takes its own part.
PPTRAIN_DEVICE void start_loading_wide_stage(uint32_t stage, int own_warp, const HeadRows<const Half>& first,
                                             const HeadRows<const Half>& second) {
  const int team = own_warp / WideHead::parts;
  const int column = own_warp % WideHead::parts * WideHead::width;
  HeadTile<WideHead>{stage + team * fragment_rows * WideHead::row_bytes + 2 * column}
      .start_loading<fragment_rows, warp_size>((team == 0 ? first : second).from_column(column));
}

/// 16 columns of a warp's rows, as left factors of mma. A register holds the two columns that a lane has of a row.
template <int rows>
struct LeftFactors {
  uint32_t fragments[rows / fragment_rows][4];

  PPTRAIN_DEVICE uint32_t& pair(int row, int half) { return fragments[row / 2][2 * half + row % 2]; }
};

/// A warp's fp32 values, spread over its lanes as mma leaves them. A lane has every eighth row, and two of every
/// eight columns. Both are numbered from 0 within the lane.
template <class Kind, int rows, int columns>
struct Sums {
  static constexpr int own_rows = rows / 8;
  static constexpr int own_columns = columns / 4;

  float values[rows / fragment_rows][columns / 8][4] = {};

  static PPTRAIN_DEVICE int row_in_warp(int row) { return 8 * row + lane() / 4; }
  static PPTRAIN_DEVICE int column_in_warp(int column) { return lane() % 4 * 2 + (column / 2 * 8 + column % 2); }

  PPTRAIN_DEVICE float& at(int row, int column) { return values[row / 2][column / 2][row % 2 * 2 + column % 2]; }

  /// Calls `body(value, row, column)`.
  template <class Body>
  PPTRAIN_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (int column = 0; column < own_columns; ++column) {
#pragma unroll
      for (int row = 0; row < own_rows; ++row) body(at(row, column), row, column);
    }
  }

  /// Rounds `value_at(row, column)` for the 16 columns from `first` on. Sums are laid out like left factors, so they
  /// stay in their lanes.
  template <bool to_f16 = Kind::is_f16, class Function>
  static PPTRAIN_DEVICE LeftFactors<rows> rounded(int first, const Function& value_at) {
    LeftFactors<rows> factors;
#pragma unroll
    for (int i = 0; i < 2 * own_rows; ++i) {
      const int row = i % own_rows;
      const int column = first / 4 + i / own_rows * 2;
      const float low = value_at(row, column);
      factors.pair(row, i / own_rows) = pack(low, value_at(row, column + 1), to_f16);
    }
    return factors;
  }

  /// Adds left x right to the 16 columns from `first` on.
  PPTRAIN_DEVICE void add(int first, const LeftFactors<rows>& left, const uint32_t (&right)[4]) {
#pragma unroll
    for (int i = 0; i < rows / fragment_rows; ++i) {
      mma<Kind::is_f16>(values[i][first / 8], left.fragments[i], right[0], right[1]);
      mma<Kind::is_f16>(values[i][first / 8 + 1], left.fragments[i], right[2], right[3]);
    }
  }

  /// Adds weights x the 16 rows of `tile` from `first_row` on.
  PPTRAIN_DEVICE void add_weighted(const LeftFactors<rows>& weights, const HeadTile<Kind>& tile, int first_row) {
#pragma unroll
    for (int column = 0; column < columns; column += fragment_rows) {
      uint32_t right[4];
      tile.load_right(right, first_row, column);
      add(column, weights, right);
    }
  }

  /// Gives each warp its team's sum, with the same bits. The whole block calls it, and needs a barrier before it uses
  /// `exchange` again.
  PPTRAIN_DEVICE void add_team(uint32_t exchange) {
    constexpr int vectors = rows / fragment_rows * columns / 8;
    const auto slot = [&](int owner, int i) -> float4& {
      return in_shared<float4>(exchange + ((owner * vectors + i) * warp_size + lane()) * vector_bytes);
    };
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const float(&own)[4] = values[i / (columns / 8)][i % (columns / 8)];
      slot(warp(), i) = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < vectors * Kind::parts; ++i) {
      const int part = i % Kind::parts;
      const int vector = i / Kind::parts;
      const float4 bits = slot(warp() / Kind::parts * Kind::parts + part, vector);
      const float terms[] = {bits.x, bits.y, bits.z, bits.w};
      float(&own)[4] = values[vector / (columns / 8)][vector % (columns / 8)];
#pragma unroll
      for (int j = 0; j < 4; ++j) own[j] = part == 0 ? terms[j] : own[j] + terms[j];
    }
  }

  /// Leaves a row only the columns from `first` to `first + reach`, and makes the others -infinity.
  PPTRAIN_DEVICE void mask(int row, int first, int reach) {
#pragma unroll
    for (int column = 0; column < own_columns; ++column) {
      // One unsigned comparison tests both ends.
      if (static_cast<unsigned>(column_in_warp(column) - first) > static_cast<unsigned>(reach)) {
        at(row, column) = -INFINITY;
      }
    }
  }

  /// Goes through a tile that is the warp's own, so that each lane stores 16 bytes at a time.
  PPTRAIN_DEVICE void store(const HeadRows<Half>& output, float factor, const HeadTile<Kind>& tile) {
    __syncwarp();
    for_each([&](float value, int row, int column) {
      if (column % 2 == 1) return;
      in_shared<uint32_t>(tile.vector(row_in_warp(row), column / 2) + lane() % 4 * 4) =
          pack(value * factor, at(row, column + 1) * factor, Kind::is_f16);
    });
    __syncwarp();
    constexpr int per_row = columns / vector_size;
    const int index = lane() % per_row;
    if (index * vector_size >= output.size) return;
#pragma unroll
    for (int first = 0; first < rows; first += warp_size / per_row) {
      const int row = first + lane() / per_row;
      store_bits(output.data + (row * output.stride + index * vector_size), in_shared<uint4>(tile.vector(row, index)));
    }
  }
};

/// The rows that a warp keeps. They arrive in `tile`, and either stay there or move on into registers.
template <class Kind, int rows, bool in_registers>
class KeptRows {
 public:
  /// `exchange` is where a team adds up its products.
  PPTRAIN_DEVICE KeptRows(uint32_t address, const HeadRows<const Half>& source, uint32_t exchange = 0)
      : tile{address}, exchange_(exchange) {
    tile.template start_loading<rows, warp_size>(source);
  }

  /// Waits for all of the thread's committed copies, if the rows go into registers.
  PPTRAIN_DEVICE void settle() {
    if constexpr (in_registers) {
      await_copies();
      __syncwarp();
#pragma unroll
      for (int column = 0; column < Kind::width; column += fragment_rows) held_[column / fragment_rows] = load(column);
    }
  }

  /// The products with each of the first `count` rows of `other`.
  template <int count>
  PPTRAIN_DEVICE Sums<Kind, rows, count> times(const HeadTile<Kind>& other) const {
    Sums<Kind, rows, count> products;
#pragma unroll
    for (int column = 0; column < Kind::width; column += fragment_rows) {
      const LeftFactors<rows> left = in_registers ? held_[in_registers ? column / fragment_rows : 0] : load(column);
#pragma unroll
      for (int row = 0; row < count; row += fragment_rows) {
        uint32_t right[4];
        other.load_right_transposed(right, row, column);
        products.add(row, left, right);
      }
    }
    if constexpr (Kind::parts > 1) products.add_team(exchange_);
    return products;
  }

  template <int count>
  PPTRAIN_DEVICE Sums<Kind, rows, count> scores(const AttentionInput& input, const HeadTile<Kind>& other) const {
    Sums<Kind, rows, count> products = times<count>(other);
    if constexpr (Kind::is_capped) {
      products.for_each([&](float& product, int /*row*/, int /*column*/) { product = input.squashed(product); });
    }
    return products;
  }

  HeadTile<Kind> tile;

 private:
  PPTRAIN_DEVICE LeftFactors<rows> load(int column) const {
    LeftFactors<rows> left;
#pragma unroll
    for (int i = 0; i < rows / fragment_rows; ++i) tile.load_left(left.fragments[i], i * fragment_rows, column);
    return left;
  }

  uint32_t exchange_;
  LeftFactors<rows> held_[in_registers ? Kind::width / fragment_rows : 1];
};

/// The slope of tanh, from its result. It is 0 for a masked score, where 0 x infinity would make a NaN.
template <class Kind>
PPTRAIN_DEVICE float slope_at(float score) {
  return Kind::is_capped ? __saturatef(1 - score * score) : 1;
}

}  // namespace pptrain::cuda
