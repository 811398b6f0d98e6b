#include "cuda_backend.hpp"
#include "epilogue.cuh"

namespace pptrain::cuda {
namespace {

PPTRAIN_DEVICE Vector opening(const Vector& gate, Activation activation) {
  return make_vector([&](int i) {
    const float argument = gate[i] * (activation.linear + activation.cubic * gate[i] * gate[i]);
    return __fdividef(1.0F, 1.0F + exponential(-argument));
  });
}

/// Without a residual, it only applies the epilogue.
__global__ void add_kernel(WarpTiles tiles, Rows<const Half> residual, EpilogueReader branch, Rows<Half> sum) {
  const TwoVectors values = branch.read(tiles);
  const int column = WarpTiles::column();
  for_my_rows(tiles, [&](int row, int side) {
    store(sum[row] + column, residual.data ? load(residual[row] + column) + values.sides[side] : values.sides[side]);
  });
}

/// The tiles cover half of each head, and each of their columns stands for two.
struct HeadColumns {
  int half;
  int pairs;         ///< that turn
  int turned_width;  ///< the tiles' columns from here on are value heads

  PPTRAIN_DEVICE int place(int column, bool second) const {
    const int within = column % half;
    const int start = 2 * (column - within) + within;
    return within < pairs ? start + (second ? pairs : 0) : start + (second ? half : pairs);
  }
};

/// `angles` are those of the vector's four pairs.
PPTRAIN_DEVICE Vector turn_neighbours(const Vector& values, Place<const float> angles, int pairs, float sign) {
  return make_vector([&](int i) {
    return values[i] * angles[i / 2] + values[i ^ 1] * angles[pairs + i / 2] * (i % 2 == 0 ? -sign : sign);
  });
}

__global__ void rope_kernel(WarpTiles tiles, EpilogueReader epilogue, HeadColumns heads, Rows<const int32_t> table_rows,
                            Rows<const float> table, bool interleaved, float sign, Rows<Half> qkv) {
  const TwoVectors lows = epilogue.read(tiles, [&](int column) { return heads.place(column, false); });
  const TwoVectors highs = epilogue.read(tiles, [&](int column) { return heads.place(column, true); });
  const int column = WarpTiles::column();
  const int pair = column % heads.half;
  for_my_rows(tiles, [&](int row, int side) {
    Vector low = lows.sides[side];
    Vector high = highs.sides[side];
    const Place<const float> angles = table[table_rows[0][row]];
    const bool turns = column < heads.turned_width && pair < heads.pairs;
    if (turns && interleaved) {
      low = turn_neighbours(low, angles + pair / 2, heads.pairs, sign);
      high = turn_neighbours(high, angles + (heads.pairs + pair) / 2, heads.pairs, sign);
    } else if (turns) {
      const Vector cosines = load(angles + pair);
      const Vector sines = load(angles + heads.pairs + pair) * sign;
      low = low * cosines + high * sines * -1.0F;
      high = high * cosines + lows.sides[side] * sines;
    }
    store(qkv[row] + heads.place(column, false), low);
    store(qkv[row] + heads.place(column, true), high);
  });
}

__global__ void gate_kernel(WarpTiles tiles, EpilogueReader gate_up, Activation activation, Rows<Half> kept,
                            Rows<Half> output) {
  const TwoVectors gates = gate_up.read(tiles);
  const TwoVectors ups = gate_up.read(tiles, tiles.columns());
  const int column = WarpTiles::column();
  for_my_rows(tiles, [&](int row, int side) {
    store(output[row] + column, gates.sides[side] * opening(gates.sides[side], activation) * ups.sides[side]);
    if (!kept.data) return;
    store(kept[row] + column, gates.sides[side]);
    store(kept[row] + tiles.columns() + column, ups.sides[side]);
  });
}

__global__ void gate_backward_kernel(WarpTiles tiles, EpilogueReader output_gradient, Activation activation,
                                     Rows<const Half> gate_up, Rows<Half> gradient) {
  const TwoVectors incoming = output_gradient.read(tiles);
  const int column = WarpTiles::column();
  for_my_rows(tiles, [&](int row, int side) {
    const Vector gate = load(gate_up[row] + column);
    const Vector up = load(gate_up[row] + tiles.columns() + column);
    const Vector open = opening(gate, activation);
    const Vector passed = incoming.sides[side] * open;
    const Vector growth = make_vector([&](int i) {
      return 1.0F + gate[i] * (1.0F - open[i]) * (activation.linear + 3 * activation.cubic * gate[i] * gate[i]);
    });
    store(gradient[row] + column, passed * up * growth);
    store(gradient[row] + tiles.columns() + column, passed * gate);
  });
}

__global__ void drop_kernel(Cells cells, Rows<const Half> input, DropoutMask mask, Rows<const uint32_t> token_keys,
                            Rows<Half> output) {
  const auto [row, column, exists] = cells.mine();
  if (exists) store(output[row] + column, load(input[row] + column) * mask_factors(mask, token_keys[0][row], column));
}

__global__ void scale_kernel(Cells cells, Rows<const Half> input, float scale, Rows<Half> output) {
  const auto [row, column, exists] = cells.mine();
  if (exists) store(output[row] + column, load(input[row] + column) * scale);
}

}  // namespace

void CudaBackend::upload_scaled(const void* source, DType source_type, float scale, const Tensor& destination) {
  // Only values of the same size can be converted in place.
  if (size_of(source_type) != size_of(destination.type))
    return Backend::upload_scaled(source, source_type, scale, destination);
  const Tensor stored = destination.reshaped(destination.rows, destination.columns, source_type);
  upload(source, stored);
  if (source_type == destination.type && scale == 1) return;
  const Cells cells(destination);
  launch(scale_kernel, cells.shape("scaling", stream()), cells, stored, scale, destination);
}

void CudaBackend::add(const Tensor& residual, const Epilogue& branch, const Tensor& sum) {
  const WarpTiles tiles(sum);
  launch(add_kernel, tiles.shape("adding", stream()), tiles, residual, branch, sum);
}

void CudaBackend::apply_epilogue(const Epilogue& epilogue) {
  if (epilogue.is_final()) return;
  const WarpTiles tiles(epilogue.values);
  launch(add_kernel, tiles.shape("applying an epilogue", stream()), tiles, {}, epilogue, epilogue.values);
}

void CudaBackend::apply_rope(const Epilogue& qkv, const Rope& rope, Direction direction) {
  const HeadShape& heads = rope.heads;
  const int64_t turned = heads.query_width() + heads.key_width();
  // Values that are final already need no visit.
  Epilogue visited = qkv;
  if (qkv.is_final()) visited.values = qkv.values.column_range(0, turned);
  const WarpTiles tiles(visited.values.rows, visited.values.columns / 2);
  const HeadColumns columns{heads.size / 2, static_cast<int>(rope.table.columns / 2), static_cast<int>(turned / 2)};
  launch(rope_kernel, tiles.shape("applying RoPE", stream()), tiles, visited, columns, rope.table_rows, rope.table,
         rope.interleaved, direction == Direction::forward ? 1.0F : -1.0F, visited.values);
}

// A tile is no whole row, so the codes take a pass of their own in these two.

void CudaBackend::gate(const Epilogue& gate_up, Activation activation, bool keep, const QuantizedInput& output) {
  const WarpTiles tiles(output.values);
  launch(gate_kernel, tiles.shape("gating", stream()), tiles, gate_up, activation,
         keep && !gate_up.is_final() ? gate_up.values : Tensor{}, output.values);
  quantize_input(output);
}

void CudaBackend::gate_backward(const Epilogue& output_gradient, Activation activation, const QuantizedInput& gate_up) {
  const WarpTiles tiles(output_gradient.values);
  launch(gate_backward_kernel, tiles.shape("gating backward", stream()), tiles, output_gradient, activation,
         gate_up.values, gate_up.values);
  quantize_input(gate_up);
}

void CudaBackend::drop(const Tensor& input, const Dropout& dropout, const Tensor& output) {
  const Cells cells(input);
  launch(drop_kernel, cells.shape("dropping", stream()), cells, input, dropout.mask, dropout.token_keys, output);
}

}  // namespace pptrain::cuda
