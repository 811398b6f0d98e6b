#pragma once

// The kernel that applies an epilogue and one elementwise operation, and measures each row of what it writes.
//
// An operation is a struct with:
//   `operands`, if it has any: the 16-bit tensors that are fetched beside the matmul's result
//   `traits`
//   `Constants`, what a lane keeps for its columns, which is built from the operation and a StripLane
//   `apply(constants, row)`, for a StripRow

#include "epilogue_readers.cuh"
#include "partial_sums.hpp"

namespace pptrain::cuda {

struct OperationTraits {
  bool measures = false;        ///< it calls StripRow::measure
  bool sums = false;            ///< it adds to StripRow::sum
  bool gives_input = false;     ///< it sets StripRow::forward_input, for the factors' gradients
  bool fetches_angles = false;  ///< its Constants fetch a row of RoPE's table
};

/// The numbers that are fetched for each row.
enum RowScalar : uint8_t { absmax_scalar, key_scalar, inverse_rms_scalar, dot_scalar, scalar_count };

struct StripJob {
  int first_row;
  int end_row;
  StripPlace place;
  int hadamard_size;
  Rows<const uint32_t> scalars[scalar_count];
  Pitched<float> absmax_parts{};  ///< [rows, strips]
  Pitched<float> sum_parts{};
  Rows<float> gradient_parts{};  ///< a row for each band
};

struct StripLane {
  int column;
  bool exists;
  int first_row;  ///< of the warp; its second is `strip_warps` further
  int row_step;
  int end_row;
};

template <class Operation, class = void>
inline constexpr int operand_count = 0;
template <class Operation>
inline constexpr int operand_count<Operation, std::void_t<decltype(Operation::operands)>> =
    std::extent_v<decltype(Operation::operands)>;

template <class Operation, class Reader>
struct StripMemory {
  static constexpr int results = Reader::results;
  static constexpr int operands = operand_count<Operation>;
  static constexpr bool sums_gradients = Operation::traits.gives_input && Reader::groups > 0;

  struct Row {
    /// The raw results, the operands, and the angles.
    Half strips[2 * results + operands + (Operation::traits.fetches_angles ? 1 : 0)][strip_width];
    uint32_t scalars[scalar_count];

    PPTRAIN_DEVICE RawStrip& raw(int result) { return reinterpret_cast<RawStrip&>(strips[2 * result]); }
    PPTRAIN_DEVICE Half* operand(int index) { return strips[2 * results + index]; }
  };

  Row ring[Reader::stages][strip_rows];
  Half deltas[results > 0 ? results* strip_rows : 1][results > 0 ? strip_width + 4 * vector_size : vector_size];
  Half forward_input[sums_gradients ? strip_rows : 1][sums_gradients ? strip_width + vector_size : vector_size];
  alignas(16) typename Reader::Memory reader;
};

/// A lane's vector of one row, as an operation sees it.
template <class Memory, bool f16>
struct StripRow {
  static constexpr bool is_f16 = f16;
  using Stored = Packed<is_f16>;

  PPTRAIN_DEVICE Stored operand(int i) const { return Stored::from(fetched.operand(i) + lane() * vector_size); }
  PPTRAIN_DEVICE const float* angles() const {
    return reinterpret_cast<const float*>(fetched.operand(Memory::operands));
  }
  PPTRAIN_DEVICE float scalar(RowScalar which) const { return __uint_as_float(fetched.scalars[which]); }

  PPTRAIN_DEVICE void write(const Pitched<Half>& tensor, const Stored& vector) const {
    Half* address = tensor.at(index, StripPlace::column());
    if (exists) vector.store_at(address);
  }
  /// The whole warp calls it.
  PPTRAIN_DEVICE void measure(const Stored& vector) {
    absmax = hadamard.absmax((exists ? vector : Stored{}).words, absmax);
  }

  typename Memory::Row& fetched;
  const Hadamard& hadamard;
  int index;
  bool exists;
  Vector results[Memory::results > 0 ? Memory::results : 1]{};
  float absmax = 0;
  float sum = 0;
  Stored forward_input{};
};

template <class Operation, class Reader>
class StripBlock {
  using Memory = StripMemory<Operation, Reader>;
  using Row = StripRow<Memory, Reader::is_f16>;
  static constexpr int stages = Reader::stages;
  static constexpr int results = Reader::results;
  static constexpr OperationTraits traits = Operation::traits;

 public:
  PPTRAIN_DEVICE StripBlock(const StripJob& job, const DeviceEpilogue& epilogue, const Operation& operation)
      : job_(job),
        operation_(operation),
        memory_(shared_block<Memory>()),
        lane_{StripPlace::column(), !Reader::has_edge || StripPlace::column() < job.place.columns,
              job.first_row + static_cast<int>(strip_rows * blockIdx.y) + warp(),
              static_cast<int>(strip_rows * gridDim.y), job.end_row},
        reader_(epilogue, job.place, memory_.reader),
        constants_(operation, lane_),
        hadamard_(Reader::has_edge ? job.hadamard_size : largest_hadamard, Reader::is_f16) {
#pragma unroll
    for (int i = 0; i < scalar_count; ++i) {
      if (lane() == i) scalars_ = job.scalars[i].data;
    }
  }

  PPTRAIN_DEVICE void run() {
    int top = job_.first_row + static_cast<int>(strip_rows * blockIdx.y);
#pragma unroll
    for (int stage = 0; stage < stages; ++stage) fetch(stage, stage, top + stage * lane_.row_step);
    reader_.load_constants();
    await_tile();
    // `turn` counts through one more than the stages.
    for (int stage = 0, turn = 0; top < job_.end_row; top += lane_.row_step) {
      if constexpr (results > 0) share_deltas(stage, turn, top);
      const Row upper = apply(stage, top, warp());
      const Row lower = apply(stage, top, warp() + strip_warps);
      __syncwarp();
      fetch(stage, turn == 0 ? stages : turn - 1, top + stages * lane_.row_step);
      report(upper, lower, top);
      await_tile();
      if constexpr (Memory::sums_gradients) reader_.add_gradients(memory_.forward_input, turn);
      stage = stage == stages - 1 ? 0 : stage + 1;
      turn = turn == stages ? 0 : turn + 1;
    }
    if constexpr (Memory::sums_gradients) {
      if (job_.gradient_parts.data) reader_.write_gradients(&job_.gradient_parts[blockIdx.y][0]);
    }
  }

 private:
  /// Each warp fetches its own two rows.
  PPTRAIN_DEVICE void fetch(int stage, int turn, int top) {
    if (top < job_.end_row) {
      fetch_row(memory_.ring[stage][warp()], top + warp(), 0);
      fetch_row(memory_.ring[stage][warp() + strip_warps], top + warp() + strip_warps, 1);
      reader_.fetch_tile(turn, top);
    }
    end_copy_group();
  }

  PPTRAIN_DEVICE void fetch_row(typename Memory::Row& fetched, int row, int side) {
    if constexpr (results > 0) {
#pragma unroll
      for (int result = 0; result < results; ++result) reader_.fetch_row(fetched.raw(result), result, row);
    }
    if constexpr (Memory::operands > 0) {
#pragma unroll
      for (int i = 0; i < Memory::operands; ++i) {
        const Half* source = operation_.operands[i].at(row, lane_.column);
        if (lane_.exists) start_copy(fetched.operand(i) + lane() * vector_size, source);
      }
    }
    if constexpr (traits.fetches_angles) constants_.fetch_angles(fetched.operand(Memory::operands), row, side);
    if (results > 0 && scalars_) start_word_copy(&fetched.scalars[lane()], scalars_ + static_cast<uint32_t>(row));
  }

  static PPTRAIN_DEVICE void await_tile() {
    await_copy_groups<stages - 1>();
    results > 0 ? __syncthreads() : __syncwarp();
  }

  PPTRAIN_DEVICE void share_deltas(int stage, int turn, int top) const {
    const uint32_t keys[] = {memory_.ring[stage][lane() / 4].scalars[key_scalar],
                             memory_.ring[stage][lane() / 4 + 8].scalars[key_scalar]};
#pragma unroll
    for (int result = 0; result < results; ++result) {
      const DeltaVectors deltas = reader_.deltas(result, turn, top, keys);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        Row::Stored::of(deltas.side(side))
            .store_at(&memory_.deltas[result * strip_rows + 8 * side + lane() / 4]
                                     [warp() * warp_columns + lane() % 4 * vector_size]);
      }
    }
    __syncthreads();
  }

  PPTRAIN_DEVICE Row apply(int stage, int top, int local) const {
    Row row{memory_.ring[stage][local], hadamard_, top + local, lane_.exists};
    if constexpr (results > 0) {
#pragma unroll
      for (int result = 0; result < results; ++result) {
        const auto delta = Row::Stored::from(&memory_.deltas[result * strip_rows + local][lane() * vector_size]);
        row.results[result] =
            reader_.value(row.fetched.raw(result), result, row.scalar(absmax_scalar), delta.widened());
      }
    }
    operation_.apply(constants_, row);
    if constexpr (Memory::sums_gradients)
      row.forward_input.store_at(&memory_.forward_input[local][lane() * vector_size]);
    return row;
  }

  /// Lanes 0 and 1 write the figures of the warp's two rows.
  PPTRAIN_DEVICE void report(const Row& upper, const Row& lower, int top) const {
    const bool odd = lane() % 2 == 1;
    const int row = top - job_.first_row + warp() + (odd ? strip_warps : 0);
    if constexpr (traits.measures) {
      const uint32_t first = ptx::warp_max(__float_as_uint(upper.absmax));
      const uint32_t second = ptx::warp_max(__float_as_uint(lower.absmax));
      float* part = job_.absmax_parts.at(row, blockIdx.x);
      if (lane() < 2 && job_.absmax_parts.data) *part = __uint_as_float(odd ? second : first);
    }
    if constexpr (traits.sums) {
      const float sums[] = {lane_.exists ? upper.sum : 0, lane_.exists ? lower.sum : 0};
      float total = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(all_lanes, odd ? sums[0] : sums[1], 1);
#pragma unroll
      for (int distance = 2; distance < warp_size; distance *= 2) total += __shfl_xor_sync(all_lanes, total, distance);
      float* part = job_.sum_parts.at(row, blockIdx.x);
      if (lane() < 2 && job_.sum_parts.data) *part = total;
    }
  }

  const StripJob& job_;
  const Operation& operation_;
  Memory& memory_;
  StripLane lane_;
  Reader reader_;
  typename Operation::Constants constants_;
  Hadamard hadamard_;
  const uint32_t* scalars_ = nullptr;
};

#if __CUDA_ARCH__ < 800
constexpr int most_strip_blocks = 1024 / strip_threads;  // that an SM holds
#else
constexpr int most_strip_blocks = 1536 / strip_threads;
#endif

template <class Operation, class Reader>
__global__ void __launch_bounds__(strip_threads, std::min(Reader::blocks_per_processor, most_strip_blocks))
    strip_kernel(const StripJob job, const __grid_constant__ DeviceEpilogue epilogue, const Operation operation) {
  if (!Reader::is_f16 && ptx::is_turing()) return;  // it has no bf16
  StripBlock<Operation, Reader>(job, epilogue, operation).run();
}

/// What a strip kernel reads and measures, besides its operation's own tensors.
struct StripWork {
  const char* name;
  int64_t columns;  ///< of the strips, so of one part of the result
  MatmulInput output;
  const Epilogue& epilogue;
  const std::vector<LoraDelta>& deltas;
  Tensor inverse_rms{};
  Tensor dots{};
};

template <class Reader, class Operation>
void run_strips(const CudaBackend& backend, const StripWork& work, const Operation& operation) {
  using Memory = StripMemory<Operation, Reader>;
  const MatmulInput& output = work.output;
  const int64_t rows = output.values.rows;
  const int64_t strips = divide_up(work.columns, strip_width);
  const bool has_gradients = Memory::sums_gradients && work.epilogue.has_factor_gradients();
  // Each band leaves a part of the gradients, so those kernels take no more bands than fill the card once.
  const int64_t most_bands =
      bands_for(backend.gpu(), rows, strips, Reader::blocks_per_processor, sizeof(Memory), has_gradients ? 1 : 2);
  const int64_t group_size = work.columns * group_ranks;
  PartsWorkspace workspace(backend);
  const Tensor gradient_parts = workspace.take(has_gradients ? most_bands : 0, Reader::groups * group_size);
  StripJob job{0,
               0,
               {static_cast<int>(work.columns)},
               hadamard_size(output.absmax.empty() ? strip_width : output.values.columns),
               {work.epilogue.row_absmax, has_masks(work.epilogue) ? work.epilogue.dropout.token_keys : Tensor{},
                work.inverse_rms, work.dots}};
  const DeviceEpilogue epilogue(work.epilogue, work.deltas);
  const int64_t at_once = workspace.rows_at_once(rows, 2 * strips);
  for (int64_t first = 0; first < rows; first += at_once) {
    const MatmulInput own = output.row_range(first, std::min(at_once, rows - first));
    const int64_t bands = std::min(most_bands, own.values.rows / strip_rows);
    PartsWorkspace rest = workspace;
    PartialSums sums{
        .absmax = own.absmax, .sums = own.dots.empty() ? own.inverse_rms : own.dots, .norm = own.folded_norm};
    if (!sums.absmax.empty()) sums.absmax_parts = rest.take(own.values.rows, strips);
    if (!sums.sums.empty()) sums.sum_parts = rest.take(own.values.rows, strips);
    for (int64_t group = 0; has_gradients && group < std::ssize(work.deltas); ++group)
      sums.matrices.push_back(
          {gradient_parts.top(bands).column_range(group * group_size, group_size), work.deltas[group].factor_gradient});
    job.first_row = static_cast<int>(first);
    job.end_row = static_cast<int>(first + own.values.rows);
    job.absmax_parts = sums.absmax_parts;
    job.sum_parts = sums.sum_parts;
    job.gradient_parts = gradient_parts;
    launch(strip_kernel<Operation, Reader>,
           {work.name, backend.stream(), dim3(strips, bands), strip_threads, sizeof(Memory)}, job, epilogue, operation);
    add_partial_sums(sums, backend.stream());
  }
}

template <int results, class Operation>
void run_general_strips(const CudaBackend& backend, const StripWork& work, const Operation& operation) {
  if (work.output.values.type == DType::f16) return run_strips<GeneralReader<results, true>>(backend, work, operation);
  run_strips<GeneralReader<results, false>>(backend, work, operation);
}

/// For a backward epilogue that `thin_deltas` has passed, with at most that many groups.
template <int groups, class Operation>
void run_backward_strips(const CudaBackend& backend, const StripWork& work, const Operation& operation) {
  if (has_masks(work.epilogue)) return run_strips<ThinReader<1, groups, true>>(backend, work, operation);
  run_strips<ThinReader<1, groups>>(backend, work, operation);
}

/// For operations that keep nothing for their columns.
struct NoConstants {
  template <class Operation>
  PPTRAIN_DEVICE NoConstants(const Operation& /*operation*/, const StripLane& /*place*/) {}
};

PPTRAIN_DEVICE float dot_of(const Vector& a, const Vector& b) { return sum_of(a * b); }

}  // namespace pptrain::cuda
