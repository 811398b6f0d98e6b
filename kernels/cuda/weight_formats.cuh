#pragma once

#include "pptrain/core/frozen_product.hpp"
#include "pptrain/core/int8.hpp"
#include "pptrain/core/nf4.hpp"
#include "vectors.cuh"

namespace pptrain::cuda {

/// A format says how the codes of one vector are packed into a word.
struct Nf4Format {
  using Word = uint32_t;
  static PPTRAIN_DEVICE int shift_of(int i) { return 4 * (i ^ 1); }
  static PPTRAIN_DEVICE Word encode(float scaled, int i) { return nf4::nearest_code(scaled) << shift_of(i); }
  /// Sixteen levels lie in sixteen banks of shared memory, so look-ups never conflict.
  static PPTRAIN_DEVICE float decode(Word word, int i) { return shared_memory<float>()[word >> shift_of(i) & 15U]; }
};

struct Int8Format {
  using Word = uint64_t;
  static PPTRAIN_DEVICE Word encode(float scaled, int i) { return Word{int8::nearest_code(scaled)} << (8 * i); }
  static PPTRAIN_DEVICE float decode(Word word, int i) {
    return int8::level_of(static_cast<uint32_t>(word >> (8 * i)) & 255U);
  }
};

/// Comes before a barrier, and that before any decoding.
PPTRAIN_DEVICE void share_levels() {
  if (threadIdx.x == 0) *shared_memory<nf4::Levels>() = {};
}

constexpr int expansions_per_thread = 4;

/// Calls `use(cell, weights)` for each of the thread's cells, also those that do not exist.
template <class Format, class Stored, class Use>
PPTRAIN_DEVICE void expand_my_cells(const Cells& cells, const Rows<const uint8_t>& codes,
                                    const Rows<const Stored>& scales, const Use& use) {
  share_levels();
  // All loads come before the first store, so that they are in flight together.
  typename Format::Word packed[expansions_per_thread] = {};
  float scale[expansions_per_thread] = {};
#pragma unroll
  for (int turn = 0; turn < expansions_per_thread; ++turn) {
    const Cells::Cell cell = cells.mine(turn, expansions_per_thread);
    if (!cell.exists) continue;
    packed[turn] = reinterpret_cast<const typename Format::Word*>(codes[cell.row].address)[cell.column / vector_size];
    scale[turn] = load_one(scales[cell.row] + cell.column / block_size);
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < expansions_per_thread; ++turn) {
    use(cells.mine(turn, expansions_per_thread),
        make_vector([&](int i) { return Format::decode(packed[turn], i); }) * scale[turn]);
  }
}

/// Calls `visit` with a value of the matrix's format and one of its scales' type.
template <class Visitor>
void visit_types(const FrozenMatrix& matrix, const Visitor& visit) {
  const auto with_format = [&](auto stored) {
    matrix.quantization == Quantization::nf4 ? visit(Nf4Format(), stored) : visit(Int8Format(), stored);
  };
  matrix.scales.type == DType::f32 ? with_format(0.0F) : with_format(Half());
}

}  // namespace pptrain::cuda
