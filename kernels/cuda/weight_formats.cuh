#pragma once

#include "pptrain/backend/frozen_matmul.hpp"
#include "pptrain/backend/int8.hpp"
#include "pptrain/backend/mxfp4.hpp"
#include "pptrain/backend/nf4.hpp"
#include "vectors.cuh"

namespace pptrain::cuda {

/// A format says how the codes of one vector are packed into a word.
struct Nf4Format {
  using Word = uint32_t;
  static constexpr int scale_width = block_size;
  static PPTRAIN_DEVICE int shift_of(int i) { return 4 * (i ^ 1); }
  static PPTRAIN_DEVICE Word encode(float scaled, int i) { return nf4::nearest_code(scaled) << shift_of(i); }
  /// Sixteen levels lie in sixteen banks of shared memory, so look-ups never conflict.
  static PPTRAIN_DEVICE float decode(Word word, int i) { return shared_memory<float>()[word >> shift_of(i) & 15U]; }

  /// A byte's entry in a look-up table. The next two read such a table, for two weights in fp16.
  static PPTRAIN_DEVICE uint32_t f16_levels(uint32_t byte, const nf4::Levels& levels) {
    return pack(levels.values[byte >> 4U], levels.values[byte & 15U], true);
  }
  template <class Table>
  static PPTRAIN_DEVICE uint32_t pair_in_row(const Table& table, Word word, int pair) {
    return table(word, pair);
  }
  /// The two rows trade nibbles, so that a byte holds both their codes of one column.
  template <class Table>
  static PPTRAIN_DEVICE uint32_t pair_in_column(const Table& table, Word upper, Word lower, int column) {
    const int odd = column % 2;
    return table((upper << (4 * odd) & 0xf0f0f0f0U) | (lower >> (4 - 4 * odd) & 0x0f0f0f0fU), column / 2);
  }
};

struct Int8Format {
  using Word = uint64_t;
  static constexpr int scale_width = block_size;
  static PPTRAIN_DEVICE Word encode(float scaled, int i) { return Word{int8::nearest_code(scaled)} << (8 * i); }
  static PPTRAIN_DEVICE float decode(Word word, int i) {
    return int8::level_of(static_cast<uint32_t>(word >> (8 * i)) & 255U);
  }

  static PPTRAIN_DEVICE uint32_t f16_levels(uint32_t byte, const nf4::Levels& /*levels*/) {
    return pack(int8::level_of(byte), 0, true);
  }
  template <class Table>
  static PPTRAIN_DEVICE uint32_t pair_in_row(const Table& table, Word word, int pair) {
    return pair_in_column(table, word, word >> 8U, 2 * pair);
  }
  template <class Table>
  static PPTRAIN_DEVICE uint32_t pair_in_column(const Table& table, Word upper, Word lower, int column) {
    const auto level = [&](Word word) { return table(static_cast<uint32_t>(word >> (column / 4 * 32)), column % 4); };
    return ptx::permute_bytes(level(upper), level(lower), 0x5410);
  }
};

/// It is only read, and only from a look-up table.
struct Mxfp4Format {
  using Word = uint32_t;
  static constexpr int scale_width = weights_per_scale(Quantization::mxfp4);

  static PPTRAIN_DEVICE uint32_t f16_levels(uint32_t byte, const nf4::Levels& /*levels*/) {
    return pack(mxfp4::level_of(byte & 15U), mxfp4::level_of(byte >> 4U), true);
  }
  template <class Table>
  static PPTRAIN_DEVICE uint32_t pair_in_row(const Table& table, Word word, int pair) {
    return table(word, pair);
  }
  /// NF4's, with the nibbles of a byte in the other order.
  template <class Table>
  static PPTRAIN_DEVICE uint32_t pair_in_column(const Table& table, Word upper, Word lower, int column) {
    return Nf4Format::pair_in_column(table, lower, upper, column ^ 1);
  }
};

/// A scale of MXFP4.
enum class Exponent : uint8_t {};
PPTRAIN_DEVICE float load_one(Place<const Exponent> place) { return mxfp4::scale_of(static_cast<uint8_t>(place[0])); }

/// Comes before a barrier, and that before any decoding.
PPTRAIN_DEVICE void share_levels() {
  if (threadIdx.x == 0) *shared_memory<nf4::Levels>() = {};
}

constexpr int vectors_per_thread = 4;

/// A block's cells in shared memory. Threads load neighbouring cells, 16 bytes at a time, and decode cells that lie a
/// block's width apart, so that the stores of a warp are neighbours too.
template <class Word>
struct StagedCells {
  nf4::Levels levels;
  alignas(uint4) Word words[vectors_per_thread * Cells::threads];
  float scales[Cells::threads];
};

template <class Format>
LaunchShape dequantize_shape(const Cells& cells, const char* name, cudaStream_t stream) {
  return cells.shape(name, stream, vectors_per_thread, sizeof(StagedCells<typename Format::Word>));
}

/// Calls `use(cell, weights)` for each of the thread's cells, also those that do not exist.
template <class Format, class Stored, class Use>
PPTRAIN_DEVICE void dequantize_my_cells(const Cells& cells, const Rows<const uint8_t>& codes,
                                        const Rows<const Stored>& scales, const Use& use) {
  using Word = typename Format::Word;
  constexpr int per_load = sizeof(uint4) / sizeof(Word);
  auto& staged = *shared_memory<StagedCells<Word>>();
  share_levels();
  const Cells::Cell first = cells.at((blockIdx.x * Cells::threads + threadIdx.x) * vectors_per_thread);
#pragma unroll
  for (int word = 0; word < vectors_per_thread; word += per_load) {
    store_bits(
        &staged.words[threadIdx.x * vectors_per_thread + word],
        first.exists ? load_bits(&codes[first.row][(first.column / vector_size + word) * sizeof(Word)]) : uint4{});
  }
  staged.scales[threadIdx.x] = first.exists ? load_one(scales[first.row] + first.column / block_size) : 0;
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < vectors_per_thread; ++turn) {
    const unsigned place = turn * Cells::threads + threadIdx.x;
    const Word word = staged.words[place];
    use(cells.mine(turn, vectors_per_thread),
        make_vector([&](int i) { return Format::decode(word, i); }) * staged.scales[place / vectors_per_thread]);
  }
}

/// Calls `visit` with a value of the matrix's format and one of its scales' type.
template <class Visitor>
void visit_types(const FrozenMatrix& matrix, const Visitor& visit) {
  const auto with_format = [&](auto stored) {
    switch (matrix.quantization) {
      case Quantization::nf4:
        return visit(Nf4Format(), stored);
      case Quantization::int8:
        return visit(Int8Format(), stored);
      case Quantization::mxfp4:
      case Quantization::none:
        broken_promise("a format with one scale for a block");
    }
  };
  matrix.scales.type == DType::f32 ? with_format(0.0F) : with_format(Half());
}

}  // namespace pptrain::cuda
