#pragma once

#include "pptrain/kernels/cuda.hpp"
#include "products.hpp"
#include "staging.hpp"

namespace pptrain::cuda {

/// The current device must be `gpu` when it is built.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Gpu gpu);

  cudaStream_t stream() const { return stream_.get(); }

  DeviceKind kind() const override { return DeviceKind::cuda; }
  std::string description() const override;
  int64_t free_bytes() const override;
  int64_t used_bytes() const override { return gpu_.total_bytes - free_bytes(); }
  DeviceMemory allocate(int64_t bytes) override;
  DeviceMemory allocate_pinned(int64_t bytes) override { return pin_host_memory(bytes); }
  std::unique_ptr<Shuttle> make_shuttle() override;
  void upload(const void* source, const Tensor& destination) override;
  void download(const Tensor& source, void* destination) override;
  void finish() override;
  Timestamp stamp() override;
  void name_range(const std::string& name) override;
  void zero(const Tensor& tensor) override;

  void quantize(const Tensor& weights, const FrozenMatrix& matrix) override;
  void expand(const FrozenMatrix& matrix, const Tensor& weights) override;
  void measure_rotated(const FrozenMatrix& matrix, Direction direction) override;
  void expand_rotated(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) override;
  void multiply(const Factor& left, const Factor& right, float scale, const Tensor& result, Write write) override {
    products_.multiply(left, right, scale, result, write);
  }
  void backward_terms(const Tensor& result_gradient, std::span<const TermGradients> terms, float scale) override;

  void encode(const Operand& operand) override;
  void resolve(const Pending& pending) override;
  void add(const Tensor& residual, const Pending& branch, const Tensor& sum) override;
  void normalize(const Tensor& input, const Norm& norm, const Operand& output) override;
  void normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                          const Operand& input_gradient, Write write) override;
  void rotate(const Pending& qkv, const Rotation& rotation, Direction direction) override;
  void attend(const Attention& attention) override;
  void attend_backward(const Attention& attention, const AttentionGradients& gradients) override;
  void gate(const Pending& gate_up, Activation activation, bool keep, const Operand& output) override;
  void gate_backward(const Pending& output_gradient, Activation activation, const Operand& gate_up) override;
  void drop(const Tensor& input, const Dropout& dropout, const Tensor& output) override;

  void attend_cached(const Attention& attention, const Tensor& cache) override;
  void find_gains(const Tensor& weights, const Tensor& change, const Gains& gains) override;
  void amplify(const Tensor& input, const Tensor& factors, const Tensor& output) override;
  void add_column_products(const Tensor& left, const Tensor& right, const Tensor& factors, const Tensor& sums) override;

  void gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) override;
  void scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) override;
  void cross_entropy(const CrossEntropy& loss) override;
  void accumulate(const Tensor& values, Summand summand, const Tensor& total) override;
  void update(const TrainedState& state, const AdamWStep& step) override;

 private:
  static constexpr int64_t workspace_bytes = 32 * mebibyte;  // what the manual recommends for sm_90

  size_t most_shared_bytes() const { return (gpu_.architecture < 80 ? 64 : 99) * kibibyte; }

  Gpu gpu_;
  Owned<cudaStream_t> stream_;
  Owned<cudaStream_t> shuttle_stream_ = make_stream(false);
  Event finished_;
  Event started_{Event::Timing::on};
  bool in_range_ = false;
  Staging staging_;
  DeviceMemory workspace_;  ///< for cuBLASLt, and between its calls for partial sums
  Products products_;
};

}  // namespace pptrain::cuda
