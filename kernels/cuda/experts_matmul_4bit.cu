// The grouped GEMM that decodes NF4 or MXFP4 into bf16 as it goes. A warp takes 32 columns of all the tile's rows, so
// each weight is decoded once for a tile, in registers.
//
// A step covers 64 of the summed indices, in two halves. Of a half, lane 4 g + t takes 8 t to 8 t + 7 of both operands:
// 16 bytes of a row, and one word of codes for each of its four columns.

#include "experts_matmul.cuh"
#include "nibble_codes.cuh"

namespace pptrain::cuda {
namespace {

/// How a matrix's scales are read, of which a block has one f32 or two bytes.
class NibbleScaleType {
 public:
  explicit NibbleScaleType(DType type)
      : narrow_(type == DType::f32 ? 0 : 1),
        selector_(type == DType::u8 ? 0x4140 : 0x1010),
        odd_selector_step_(type == DType::u8 ? 0x0202 : 0x2222),
        shift_(type == DType::u8 ? 7 : 0),
        is_f32_(type == DType::f32 ? ~0U : 0),
        needs_rounding_(type == DType::f32 || type == DType::f16 ? ~0U : 0) {}

  /// The word that holds a block's scales.
  PPTRAIN_DEVICE size_t word_of(size_t block) const { return block >> narrow_; }
  PPTRAIN_DEVICE unsigned word_of(unsigned block) const { return block >> narrow_; }
  /// What finds them in it.
  PPTRAIN_DEVICE uint32_t selector_of(unsigned block) const { return selector_ + block % 2 * odd_selector_step_; }
  /// The scales of the block's two halves, in bf16.
  PPTRAIN_DEVICE uint32_t half_scales(uint32_t word, uint32_t selector) const {
    const uint32_t picked = ptx::permute_bytes(word, 0, selector);
    const float scale = __uint_as_float(blend_bits(is_f32_, word, __float_as_uint(widen(picked, true))));
    return blend_bits(needs_rounding_, pack(scale, scale, false), picked << shift_);
  }

 private:
  uint32_t narrow_;
  uint32_t selector_;
  uint32_t odd_selector_step_;
  uint32_t shift_;
  uint32_t is_f32_;
  uint32_t needs_rounding_;
};

struct NibbleWeights {
  const uint4* codes;
  const uint32_t* scales;
  NibbleCodes format;
  NibbleScaleType scale_type;
};

constexpr unsigned scale_steps = 8;  // the steps whose scales are loaded together

struct NibbleStage {
  uint4 input[Routing::tile_rows * block_size / vector_size];
  uint4 codes[2 * grouped_width];
};

/// Two or three stages follow it in shared memory.
struct alignas(128) NibbleScales {
  /// By batch of steps, and by half of a block. The 8 more for each step keep stores off each other's banks.
  uint16_t values[2][2][scale_steps * (grouped_width + 8)];

  static PPTRAIN_DEVICE NibbleStage& stage(int index) {
    return reinterpret_cast<NibbleStage*>(shared_memory<NibbleScales>() + 1)[index];
  }
};

/// Brings a block's weights into shared memory, and from there into registers. Past the edge, the last column repeats.
template <Direction direction>
class NibbleReader {
 public:
  /// For half a step, by the lane's column and pair of summed indices.
  using Operands = uint32_t[4][4];

  PPTRAIN_DEVICE NibbleReader(const GroupedJob& job, const NibbleWeights& weights, int expert)
      : format_(weights.format.pinned()),
        scale_type_(weights.scale_type),
        outputs_(forward ? job.columns : job.depth),
        row_blocks_((forward ? job.depth : job.columns) / block_size) {
    const size_t first_block = static_cast<size_t>(expert) * outputs_ * row_blocks_;
    codes_ = weights.codes + 2 * first_block;
    scales_ = weights.scales + scale_type_.word_of(first_block);
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const unsigned row = (i * grouped_threads + threadIdx.x) / chunks;
      const unsigned chunk = threadIdx.x % chunks;
      code_offsets_[i] = forward ? Min()(first_column() + row, outputs_ - 1) * 2 * row_blocks_ + chunk
                                 : row * 2 * row_blocks_ + Min()(first_column() / 32 + chunk, 2 * row_blocks_ - 1);
    }
  }

  PPTRAIN_DEVICE void fetch_codes(bool exists, unsigned step, NibbleStage& stage) const {
    const unsigned step_chunks = forward ? 2 : 2 * block_size * row_blocks_;
    const uint4* codes = codes_ + size_t{step} * step_chunks;
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      ptx::copy_async_if(exists,
                         &stage.codes[code_place((i * grouped_threads + threadIdx.x) / chunks, threadIdx.x % chunks)],
                         codes + code_offsets_[i]);
    }
  }

  /// Scales come by plain loads, since their rows need not be aligned. A barrier must follow.
  PPTRAIN_DEVICE void load_first_scales() {
    StoredScales stored[scale_steps];
#pragma unroll
    for (unsigned part = 0; part < scale_steps; ++part) stored[part] = load_scales(0, part);
    next_scales_ = load_scales(1, 0);
#pragma unroll
    for (unsigned part = 0; part < scale_steps; ++part) store_scales(0, part, stored[part]);
  }
  /// Each step stores a part of the next batch, which the step before it has loaded.
  PPTRAIN_DEVICE void advance_scales(unsigned step) {
    store_scales(step / scale_steps + 1, step % scale_steps, next_scales_);
    next_scales_ = load_scales((step + 1) / scale_steps + 1, (step + 1) % scale_steps);
  }

  PPTRAIN_DEVICE void decode(Operands& operands, unsigned step, const NibbleStage& stage, unsigned half) const {
    const auto& scales = shared_memory<NibbleScales>()->values[step / scale_steps % 2];
    const unsigned lane = threadIdx.x % warp_size;
    const unsigned warp = threadIdx.x / warp_size;
    uint32_t words[4];
    uint32_t pairs[4];
    if constexpr (forward) {
      // Word i has the eight indices of the lane's column i.
      ptx::load_matrices(words, &stage.codes[code_place(32 * warp + lane % 8 * 4 + lane / 8, half)]);
      const auto own = reinterpret_cast<const uint2&>(
          scales[half][step % scale_steps * (grouped_width + 8) + 32 * warp + lane / 4 * 4]);
#pragma unroll
      for (int column = 0; column < 4; ++column) {
        format_.decode(words[column], pairs);
        const uint32_t scale = ptx::permute_bytes(own.x, own.y, 0x1010 + 0x2222 * column);
#pragma unroll
        for (int i = 0; i < 4; ++i) operands[column][i] = ptx::multiply_pairs<false>(pairs[i], scale);
      }
    } else {
      // Word i has the lane's four columns, for its pair i of indices.
      const unsigned row = 32 * half + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
      ptx::load_matrices_transposed(words, &stage.codes[code_place(row, warp)]);
      const uint4 own = load_bits(&scales[warp % 2][warp / 2 * (scale_steps * block_size + 8) +
                                                    step % scale_steps * block_size + 32 * half + lane % 4 * 8]);
      const uint32_t scale_pairs[4] = {own.x, own.y, own.z, own.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        format_.decode(format_.pair_rows(words[i]), pairs);
#pragma unroll
        for (int byte = 0; byte < 4; ++byte)
          operands[byte % 2 * 2 + byte / 2][i] = ptx::multiply_pairs<false>(pairs[byte], scale_pairs[i]);
      }
    }
  }

 private:
  struct StoredScales {
    uint32_t word;
    uint32_t selector;
  };

  static constexpr bool forward = direction == Direction::forward;
  static constexpr unsigned chunks = forward ? 2 : 4;  ///< of 16 bytes, in a row of a stage's codes
  /// A batch of scales has so many blocks of each of its rows.
  static constexpr unsigned batch_blocks = forward ? scale_steps : grouped_width / block_size;
  static constexpr unsigned batch_rows = scale_steps * grouped_threads / batch_blocks;

  static PPTRAIN_DEVICE unsigned first_column() { return GroupedJob::first_column(); }
  static PPTRAIN_DEVICE unsigned code_place(unsigned row, unsigned chunk) {
    return (row * chunks + chunk) ^ (forward ? row / 4 % 8 : row / 8 % 4);
  }

  PPTRAIN_DEVICE StoredScales load_scales(unsigned batch, unsigned part) const {
    const unsigned i = part * grouped_threads + threadIdx.x;
    const unsigned row = (forward ? first_column() : batch * batch_rows) + i / batch_blocks;
    const unsigned block = (forward ? batch * batch_blocks : first_column() / block_size) + i % batch_blocks;
    const unsigned index = Min()(row, outputs_ - 1) * row_blocks_ + Min()(block, row_blocks_ - 1);
    return {scales_[scale_type_.word_of(index)], scale_type_.selector_of(index)};
  }
  PPTRAIN_DEVICE void store_scales(unsigned batch, unsigned part, const StoredScales& stored) const {
    const unsigned place = threadIdx.x % batch_blocks * (batch_rows + 8) + threadIdx.x / batch_blocks +
                           part * (grouped_threads / batch_blocks);
    const uint32_t pair = scale_type_.half_scales(stored.word, stored.selector);
    auto& halves = shared_memory<NibbleScales>()->values[batch % 2];
    halves[0][place] = static_cast<uint16_t>(pair);
    halves[1][place] = static_cast<uint16_t>(pair >> 16U);
  }

  NibbleCodes format_;
  NibbleScaleType scale_type_;
  unsigned outputs_;
  unsigned row_blocks_;
  const uint4* codes_;
  const uint32_t* scales_;
  unsigned code_offsets_[2];
  StoredScales next_scales_{};
};

/// Neighbouring rows of the input have their halves in opposite order, so that they lie in different banks.
PPTRAIN_DEVICE unsigned input_place(unsigned row, unsigned vector) { return row * 8 + (vector ^ row % 2 * 4); }

template <int runs>
PPTRAIN_DEVICE void multiply_half(float (&sums)[runs][2][4], const uint32_t (&weights)[4][4], const NibbleStage& stage,
                                  unsigned half) {
  const unsigned own = input_place(threadIdx.x % warp_size / 4, 4 * half + threadIdx.x % 4);
#pragma unroll
  for (int run = 0; run < runs; ++run) {
    const uint4 row = stage.input[64 * run + own];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& even = weights[(i % 2) << 1];
      const auto& odd = weights[i % 2 * 2 + 1];
      const int pair = i / 2 * 2;
      ptx::mma<false>(sums[run][i % 2], {even[pair], odd[pair], even[pair + 1], odd[pair + 1]},
                      pair == 0 ? row.x : row.z, pair == 0 ? row.y : row.w);
    }
  }
}

template <Direction direction, int height>
PPTRAIN_DEVICE void multiply_nibble_tile(const GroupedJob& job, const NibbleWeights& weights, const RowTile& tile,
                                         int stages) {
  constexpr int input_copies = height * 8 / grouped_threads;
  const int steps = job.depth / block_size;
  NibbleReader<direction> reader(job, weights, tile.expert);
  unsigned input_offsets[input_copies];
#pragma unroll
  for (int i = 0; i < input_copies; ++i)
    input_offsets[i] =
        job.source_of(tile, (i * grouped_threads + threadIdx.x) / 8) * job.input_stride + threadIdx.x % 8;
  const auto fetch = [&](int step, NibbleStage& stage) {
    reader.fetch_codes(step < steps, step, stage);
    const uint4* input = job.input + ptrdiff_t{step} * 8;
#pragma unroll
    for (int i = 0; i < input_copies; ++i) {
      ptx::copy_async_if(step < steps,
                         &stage.input[i * grouped_threads + input_place(threadIdx.x / 8, threadIdx.x % 8)],
                         input + input_offsets[i]);
    }
    ptx::commit_copies();
  };
  for (int step = 0; step < stages - 1; ++step) fetch(step, NibbleScales::stage(step));
  reader.load_first_scales();
  WarpResult<height / 8, 16, 1> result(job, tile, 0, 32 * warp());

#pragma unroll 1
  for (int step = 0, current = 0, freed = stages - 1; step < steps; ++step) {
    stages == 2 ? ptx::wait_for_groups<0>() : ptx::wait_for_groups<1>();
    __syncthreads();
    const NibbleStage& stage = NibbleScales::stage(current);
    typename NibbleReader<direction>::Operands operands;
    reader.decode(operands, step, stage, 0);
    reader.advance_scales(step);
    fetch(step + stages - 1, NibbleScales::stage(freed));
    multiply_half(result.sums, operands, stage, 0);
    reader.decode(operands, step, stage, 1);
    multiply_half(result.sums, operands, stage, 1);
    freed = current;
    current = current + 1 == stages ? 0 : current + 1;
  }
  result.add_delta(result.load_delta(0));
  result.store();
}

template <Direction direction>
__global__ void __launch_bounds__(grouped_threads, 2)
    grouped_4_bit_kernel(GroupedJob job, NibbleWeights weights, int stages) {
  const RowTile tile = job.my_tile();
  with_height(
      tile, [&](auto height) { multiply_nibble_tile<direction, decltype(height)::value>(job, weights, tile, stages); });
}

}  // namespace

void multiply_4_bit(const CudaBackend& backend, const GroupedMatmul& matmul) {
  const FrozenMatrix& stack = matmul.weights.stack;
  expect(stack.values.dense() && stack.scales.dense() && matmul.first_expert == 0, "all experts' weights in one piece");
  const auto shared_bytes = [](int stages) { return sizeof(NibbleScales) + stages * sizeof(NibbleStage); };
  const int stages = holds_two_blocks(backend.gpu(), shared_bytes(3)) ? 3 : 2;
  const GroupedJob job(matmul, matmul.input.values);
  launch(matmul.direction == Direction::forward ? grouped_4_bit_kernel<Direction::forward>
                                                : grouped_4_bit_kernel<Direction::backward>,
         job.shape("experts in 4 bits", backend.stream(), shared_bytes(stages)), job,
         {static_cast<const uint4*>(kernel_address(stack.values)),
          static_cast<const uint32_t*>(kernel_address(stack.scales)),
          NibbleCodes(stack.quantization == Quantization::mxfp4, DType::bf16), NibbleScaleType(stack.scales.type)},
         stages);
}

}  // namespace pptrain::cuda
