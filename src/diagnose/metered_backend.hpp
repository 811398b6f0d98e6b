#pragma once

#include <vector>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

/// Passes every call on, and notes each operation's time with the least work that it must do.
class MeteredBackend final : public Backend {
 public:
  struct Call {
    std::string_view name;
    double flops;
    double bytes;
    Timestamp begin;
    Timestamp end;
  };

  /// `mean_keys` is how many keys a query sees on average. `rank` tells the adapters' products from the frozen ones.
  MeteredBackend(Backend& inner, double mean_keys, int64_t rank)
      : inner_(inner), mean_keys_(mean_keys), widest_adapter_(3 * rank) {}

  /// Calls are noted in `calls` until it is null again.
  void record_into(std::vector<Call>* calls) { calls_ = calls; }

  DeviceKind kind() const override { return inner_.kind(); }
  std::string description() const override { return inner_.description(); }
  int64_t free_bytes() const override { return inner_.free_bytes(); }
  int64_t used_bytes() const override { return inner_.used_bytes(); }
  DeviceMemory allocate(int64_t bytes) override { return inner_.allocate(bytes); }
  DeviceMemory allocate_pinned(int64_t bytes) override { return inner_.allocate_pinned(bytes); }
  std::unique_ptr<CopyStream> make_copy_stream() override { return inner_.make_copy_stream(); }
  void upload(const void* source, const Tensor& destination) override { inner_.upload(source, destination); }
  void download(const Tensor& source, void* destination) override { inner_.download(source, destination); }
  void finish() override { inner_.finish(); }
  Timestamp stamp() override { return inner_.stamp(); }
  void name_range(const std::string& name) override { inner_.name_range(name); }
  void quantize(const Tensor& weights, const FrozenMatrix& matrix) override { inner_.quantize(weights, matrix); }

  void attend_cached(const Attention& attention, const Tensor& cache) override {
    inner_.attend_cached(attention, cache);
  }

  void zero(const Tensor& tensor) override;
  void dequantize(const FrozenMatrix& matrix, const Tensor& weights) override;
  void measure_int8_absmax(const FrozenMatrix& matrix, Direction direction) override {
    inner_.measure_int8_absmax(matrix, direction);
  }
  void requantize_to_int8(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) override;
  void matmul(const MatmulOperand& left, const MatmulOperand& right, float scale, const Tensor& result,
              Write write) override;
  void lora_backward(const Tensor& result_gradient, std::span<const LoraGradients> deltas, float scale) override;
  void quantize_input(const QuantizedInput& quantized) override;
  void apply_epilogue(const Epilogue& epilogue) override;
  void add(const Tensor& residual, const Epilogue& branch, const Tensor& sum) override;
  void normalize(const Tensor& input, const Norm& norm, const QuantizedInput& output) override;
  void normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                          const QuantizedInput& input_gradient, Write write) override;
  void apply_rope(const Epilogue& qkv, const Rope& rope, Direction direction) override;
  void attend(const Attention& attention) override;
  void attend_backward(const Attention& attention, const AttentionGradients& gradients) override;
  void gate(const Epilogue& gate_up, Activation activation, bool keep, const QuantizedInput& output) override;
  void gate_backward(const Epilogue& output_gradient, Activation activation, const QuantizedInput& gate_up) override;
  void drop(const Tensor& input, const Dropout& dropout, const Tensor& output) override;

  void find_gains(const Tensor& weights, const Tensor& change, const Gains& gains) override;
  void amplify(const Tensor& input, const Tensor& factors, const Tensor& output) override;
  void add_column_dots(const Tensor& left, const Tensor& right, const Tensor& factors,
                       const Tensor& accumulators) override;
  void gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) override;
  void scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) override;
  void cross_entropy(const CrossEntropy& loss) override;
  void accumulate(const Tensor& values, Summand summand, const Tensor& total) override;
  void update(const TrainedState& state, const AdamWStep& step) override;

 private:
  void meter(std::string_view name, int64_t bytes, double flops, const std::function<void()>& operation);
  void meter(std::string_view name, int64_t bytes, const std::function<void()>& operation) {
    meter(name, bytes, 0, operation);
  }
  double attention_product_flops(const Attention& attention) const;

  Backend& inner_;
  double mean_keys_;
  int64_t widest_adapter_;  ///< the stacked A of q, k and v
  std::vector<Call>* calls_ = nullptr;
};

}  // namespace pptrain
