#pragma once

#include <array>
#include <vector>

#include "pptrain/backend/backend.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain::cpu {

/// Eigen's order of summation depends on a row's alignment, so results repeat only if buffers are always aligned alike.
struct alignas(64) CacheLine {
  std::array<std::byte, 64> bytes;
};
using AlignedBuffer = std::vector<CacheLine>;

/// oneDNN takes an int8 matmul's input unsigned, so its codes are stored with this added.
inline constexpr uint8_t input_offset = 128;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int ranks_on_host);

  DeviceKind kind() const override { return DeviceKind::cpu; }
  std::string description() const override;
  int64_t free_bytes() const override;
  int64_t used_bytes() const override;
  DeviceMemory allocate(int64_t bytes) override;
  DeviceMemory allocate_pinned(int64_t bytes) override { return allocate(bytes); }
  std::unique_ptr<CopyStream> make_copy_stream() override;
  void upload(const void* source, const Tensor& destination) override;
  void download(const Tensor& source, void* destination) override;
  void finish() override {}
  Timestamp stamp() override {
    return [seconds = clock_.seconds()] { return seconds; };
  }
  void name_range(const std::string& /*name*/) override {}
  void zero(const Tensor& tensor) override;
  void copy(const Tensor& from, const Tensor& to) override { upload(from.data, to); }

  void quantize(const Tensor& weights, const FrozenMatrix& matrix) override;
  void dequantize(const FrozenMatrix& matrix, const Tensor& weights) override;
  void measure_int8_absmax(const FrozenMatrix& matrix, Direction direction) override;
  void requantize_to_int8(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) override;
  void matmul(const MatmulOperand& left, const MatmulOperand& right, float scale, const Tensor& result,
              Write write) override;

  /// `prepare_input` sees whole rows, so no other operation measures one.
  void measure_input(const MatmulInput& /*input*/) override {}
  void prepare_input(const MatmulInput& input, const InputPreparation& preparation) override;
  void apply_epilogue(const Epilogue& epilogue) override;
  void add(const Tensor& residual, const Epilogue& branch, const MatmulInput& sum) override;
  void normalize(const Tensor& input, const Norm& norm, const MatmulInput& output) override;
  void normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                          const MatmulInput& input_gradient, Write write) override;
  void folded_norm_backward(const MatmulInput& input, const Epilogue& output_gradient,
                            const MatmulInput& input_gradient) override;
  void transform_heads(const Epilogue& qkv, const HeadTransform& transform, const Tensor& output) override;
  void transform_heads_backward(const Tensor& input, const HeadTransform& transform,
                                const MatmulInput& gradient) override;
  void attend(const Attention& attention) override;
  void attend_backward(const Attention& attention, const AttentionGradients& gradients) override;
  void gate(const Epilogue& gate_up, Activation activation, bool keep, const MatmulInput& output) override;
  void gate_backward(const Epilogue& output_gradient, Activation activation, const MatmulInput& gate_up) override;
  void sigmoid_gate(const Tensor& gates, const Tensor& values, const Tensor& output) override;
  void sigmoid_gate_backward(const Tensor& gates, const Tensor& values, const Tensor& gradient,
                             const Tensor& gates_gradient) override;
  void drop(const Tensor& input, const DropoutMask& mask, const DropoutContext& context) override;

  void find_gains(const Tensor& weights, const Tensor& change, const Gains& gains) override;
  void amplify(const Tensor& input, const Tensor& factors, const Tensor& output) override;
  void add_column_dots(const Tensor& left, const Tensor& right, const Tensor& factors, const Tensor& sums) override;

  std::unique_ptr<DecodingOperations> decoding() override;
  std::unique_ptr<DeltaRuleOperations> delta_rule() override;
  std::unique_ptr<ExpertOperations> experts() override;

  void gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) override;
  void scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) override;
  void cross_entropy(const CrossEntropy& loss) override;
  void accumulate(const Tensor& values, Summand summand, const Tensor& total) override;
  void update(const TrainedState& state, const AdamWStep& step) override;

 private:
  /// Calls `body` for each row, once the epilogue has been applied to it.
  void for_each_finished_row(const Epilogue& epilogue, const std::function<void(int64_t)>& body);

  int ranks_on_host_;
  Stopwatch clock_;
  AlignedBuffer key_value_gradients_;
};

}  // namespace pptrain::cpu
