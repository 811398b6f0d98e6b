#include "cuda_backend.hpp"
#include "vectors.cuh"

namespace pptrain::cuda {
namespace {

PPTRAIN_DEVICE Vector sigmoid(const Vector& values) {
  return make_vector([&](int i) { return __fdividef(1.0F, 1.0F + exponential(-values[i])); });
}

__global__ void add_kernel(Cells cells, Rows<const Bf16> residual, Rows<const Bf16> branch, Rows<Bf16> sum) {
  const auto [row, column, exists] = cells.mine();
  if (exists) store(sum[row] + column, load(residual[row] + column) + load(branch[row] + column));
}

/// The cells cover the first half of each head.
__global__ void rotate_kernel(Cells cells, Rows<Bf16> qkv, int pairs, const int32_t* positions, Rows<const float> table,
                              float sign) {
  const auto [row, column, exists] = cells.mine();
  if (!exists) return;
  const uint32_t pair = column % pairs;
  Bf16* first = qkv[row] + (2 * column - pair);
  const float* angles = table[positions[row]] + pair;
  const Vector cosines = load(angles);
  const Vector sines = load(angles + pairs) * sign;
  const Vector low = load(first);
  const Vector high = load(first + pairs);
  store(first, low * cosines + high * sines * -1.0F);
  store(first + pairs, high * cosines + low * sines);
}

__global__ void gate_kernel(Cells cells, Rows<const Bf16> gate_up, int width, Rows<Bf16> output) {
  const auto [row, column, exists] = cells.mine();
  if (!exists) return;
  const Vector gate = load(gate_up[row] + column);
  store(output[row] + column, gate * sigmoid(gate) * load(gate_up[row] + width + column));
}

__global__ void gate_backward_kernel(Cells cells, Rows<const Bf16> output_gradient, int width, Rows<Bf16> gate_up) {
  const auto [row, column, exists] = cells.mine();
  if (!exists) return;
  const Vector gate = load(gate_up[row] + column);
  const Vector up = load(gate_up[row] + width + column);
  const Vector open = sigmoid(gate);
  const Vector passed = load(output_gradient[row] + column) * open;
  store(gate_up[row] + column, passed * up * make_vector([&](int i) { return 1.0F + gate[i] * (1.0F - open[i]); }));
  store(gate_up[row] + width + column, passed * gate);
}

__global__ void drop_kernel(Cells cells, Rows<const Bf16> input, DropoutMask mask, const uint32_t* token_keys,
                            Rows<Bf16> output, Write write) {
  const Cells::Cell cell = cells.mine();
  if (!cell.exists) return;
  const uint32_t key = token_keys[cell.row];
  const Vector factors = make_vector([&](int i) {
    return mask.factor(mask.draw(key, cell.column / DropoutMask::group + i / DropoutMask::group),
                       i % DropoutMask::group);
  });
  Bf16* result = output[cell.row] + cell.column;
  const Vector kept = load(input[cell.row] + cell.column) * factors;
  store(result, write == Write::add ? load(result) + kept : kept);
}

}  // namespace

void CudaBackend::add(const Tensor& residual, const Pending& branch, const Tensor& sum) {
  const Cells cells(sum);
  launch(add_kernel, cells.shape("adding", stream()), cells, residual, branch.sum, sum);
}

void CudaBackend::rotate(const Pending& qkv, const Rotation& rotation, Direction direction) {
  const HeadShape& heads = rotation.heads;
  const Cells cells(qkv.sum.rows, (heads.query_width() + heads.key_width()) / 2);
  launch(rotate_kernel, cells.shape("rotating", stream()), cells, qkv.sum, heads.size / 2,
         rotation.positions.row<int32_t>(), rotation.table, direction == Direction::forward ? 1.0F : -1.0F);
}

void CudaBackend::gate(const Pending& gate_up, const Operand& output) {
  const Cells cells(output.values);
  launch(gate_kernel, cells.shape("gating", stream()), cells, gate_up.sum, output.values.columns, output.values);
}

void CudaBackend::gate_backward(const Pending& output_gradient, const Operand& gate_up) {
  const Cells cells(output_gradient.sum);
  launch(gate_backward_kernel, cells.shape("gating backward", stream()), cells, output_gradient.sum,
         output_gradient.sum.columns, gate_up.values);
}

void CudaBackend::drop(const Tensor& input, const Dropout& dropout, const Tensor& output, Write write) {
  const Cells cells(input);
  launch(drop_kernel, cells.shape("dropping", stream()), cells, input, dropout.mask, dropout.token_keys.row<uint32_t>(),
         output, write);
}

}  // namespace pptrain::cuda
