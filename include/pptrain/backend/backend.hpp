#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "pptrain/backend/adamw.hpp"
#include "pptrain/backend/operations.hpp"

namespace pptrain {

enum class DeviceKind : uint8_t { cpu, cuda };

/// What the planner must know about a kind of device without having one.
struct DeviceTraits {
  int64_t row_multiple;        ///< operations take token counts that are multiples of this
  int64_t reserved_bytes;      ///< memory that a rank uses outside its arena
  int64_t micro_batch_tokens;  ///< past this size, a micro-batch gains little speed
  int64_t dequantized_bytes;   ///< scratch for a slice of dequantized weights
  float weight_levels;         ///< the weights' largest int8 code. AVX2's 16-bit sums allow only 7 bits.
};
DeviceTraits traits_of(DeviceKind kind);
/// Epilogue::unit for a summed dimension of `depth`.
float int8_unit(DeviceKind kind, int64_t depth);

using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

using Timestamp = std::function<double()>;

/// Copies between one device buffer and pinned host memory, concurrently with the backend's operations.
class CopyStream {
 public:
  CopyStream() = default;
  CopyStream(const CopyStream&) = delete;
  CopyStream& operator=(const CopyStream&) = delete;
  virtual ~CopyStream() = default;

  /// Starts after the operations and the copies so far. Both tensors are dense.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  /// Operations from here on wait for this stream's copies.
  virtual void acquire() = 0;
};

class DecodingOperations;
class DeltaRuleOperations;
class ExpertOperations;
class Profile;

/// One device. Operations run in the order of the calls, perhaps after they return, and give the same bits for
/// the same input. Activations have the job's precision, and widths that are multiples of 8.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual DeviceKind kind() const = 0;
  virtual std::string description() const = 0;
  /// Memory that this rank could still allocate.
  virtual int64_t free_bytes() const = 0;
  /// As the system sees it: all that is in use on the GPU, or the process's peak on the CPU.
  virtual int64_t used_bytes() const = 0;
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  virtual DeviceMemory allocate_pinned(int64_t bytes) = 0;
  virtual std::unique_ptr<CopyStream> make_copy_stream() = 0;

  /// `source` may be reused as soon as this returns. Copies and `zero` take dense tensors.
  virtual void upload(const void* source, const Tensor& destination) = 0;
  /// The same for floats of any type, which it multiplies by `scale`. By default, the host converts them.
  virtual void upload_scaled(const void* source, DType source_type, float scale, const Tensor& destination);
  /// Waits for all earlier operations.
  virtual void download(const Tensor& source, void* destination) = 0;
  virtual void finish() = 0;
  /// The device's time in seconds when it gets to this point. Ask for it after the next `finish`.
  virtual Timestamp stamp() = 0;
  /// Names the operations up to the next call for a profiler. An empty name ends the range.
  virtual void name_range(const std::string& name) = 0;
  virtual void zero(const Tensor& tensor) = 0;
  virtual void copy(const Tensor& from, const Tensor& to) = 0;

  /// `weights` has the type of the matrix's scales.
  virtual void quantize(const Tensor& weights, const FrozenMatrix& matrix) = 0;
  virtual void dequantize(const FrozenMatrix& matrix, const Tensor& weights) = 0;
  /// Fills the matrix's `absmax` for that direction.
  virtual void measure_int8_absmax(const FrozenMatrix& matrix, Direction direction) = 0;
  /// Dequantizes, applies the Hadamard transform and rounds. `codes` is [the result's columns, the summed dimension].
  virtual void requantize_to_int8(const FrozenMatrix& matrix, Direction direction, const Tensor& codes) = 0;
  /// `result` may be f32 on any device. For int8 codes it is i32, and only `right` is transposed.
  virtual void matmul(const MatmulOperand& left, const MatmulOperand& right, float scale, const Tensor& result,
                      Write write) = 0;
  /// Forward: input x matrix^T. Backward: input x matrix.
  Epilogue frozen_matmul(const QuantizedInput& input, const FrozenMatrix& matrix, Direction direction,
                         const MatmulScratch& scratch, const Tensor& result);

  /// For values that no operation has written as a MatmulInput.
  virtual void measure_input(const MatmulInput& input) = 0;
  /// Once for each time that the input was written or measured.
  virtual void prepare_input(const MatmulInput& input, const InputPreparation& preparation) = 0;
  /// Both, for a matmul without LoRA. It does nothing if there are no codes.
  void quantize_input(const QuantizedInput& quantized);
  /// LoRA's thin matmuls, and the gradients of an epilogue's factors, as library GEMMs.
  void run_thin_matmuls(const Tensor& input, const InputPreparation& preparation);
  void add_factor_gradients(const Tensor& forward_input, const Epilogue& epilogue);

  /// Leaves the result in `values`. Other operations that take an Epilogue leave `values` undefined, unless they say
  /// otherwise.
  virtual void apply_epilogue(const Epilogue& epilogue) = 0;
  virtual void add(const Tensor& residual, const Epilogue& branch, const MatmulInput& sum) = 0;

  /// Of a MatmulInput's lists, these two write only `absmax`.
  virtual void normalize(const Tensor& input, const Norm& norm, const MatmulInput& output) = 0;
  /// The two gradients may be the same memory.
  virtual void normalize_backward(const Tensor& input, const Norm& norm, const Tensor& output_gradient,
                                  const MatmulInput& input_gradient, Write write) = 0;
  /// Adds to `input_gradient` what an int8 matmul's epilogue gives through the norm that was folded into it.
  /// `input` has that norm and its saved inverse_rms, and the dots of the matmul's backward pass.
  virtual void folded_norm_backward(const MatmulInput& input, const Epilogue& output_gradient,
                                    const MatmulInput& input_gradient) = 0;

  /// Without a norm, `output` may be `qkv.values`. Otherwise the epilogue's result is left there.
  virtual void transform_heads(const Epilogue& qkv, const HeadTransform& transform, const Tensor& output) = 0;
  /// In place. Under a norm, it needs the forward `input`. Without one, the gradient's `forward_result` is the
  /// transform's output. Where values come from keys, the keys' columns get the sum of both gradients.
  virtual void transform_heads_backward(const Tensor& input, const HeadTransform& transform,
                                        const MatmulInput& gradient) = 0;
  virtual void attend(const Attention& attention) = 0;
  virtual void attend_backward(const Attention& attention, const AttentionGradients& gradients) = 0;

  /// activation(left half) * right half. With `keep`, it also leaves the epilogue's result in `gate_up.values`.
  virtual void gate(const Epilogue& gate_up, Activation activation, bool keep, const MatmulInput& output) = 0;
  /// Replaces `gate_up` by its gradient. It computes the epilogue's forward input.
  virtual void gate_backward(const Epilogue& output_gradient, Activation activation, const MatmulInput& gate_up) = 0;
  /// output = sigmoid(gates) * values
  virtual void sigmoid_gate(const Tensor& gates, const Tensor& values, const Tensor& output) = 0;
  /// Turns `gradient` from the output's into that of the values.
  virtual void sigmoid_gate_backward(const Tensor& gates, const Tensor& values, const Tensor& gradient,
                                     const Tensor& gates_gradient) = 0;

  /// Into the context's scratch. It only clears values, and scales none.
  virtual void drop(const Tensor& input, const DropoutMask& mask, const DropoutContext& context) = 0;

  /// DoRA's gains, from the row norms of weights + change.
  virtual void find_gains(const Tensor& weights, const Tensor& change, const Gains& gains) = 0;
  /// Multiplies each column by its factor.
  virtual void amplify(const Tensor& input, const Tensor& factors, const Tensor& output) = 0;
  /// sums[i] += dot(column i of left, column i of right) * factors[i]
  virtual void add_column_dots(const Tensor& left, const Tensor& right, const Tensor& factors, const Tensor& sums) = 0;

  /// The operations that only generation or one kind of block needs. They hold no state, and must not outlive the
  /// backend.
  virtual std::unique_ptr<DecodingOperations> decoding() = 0;
  virtual std::unique_ptr<DeltaRuleOperations> delta_rule() = 0;
  virtual std::unique_ptr<ExpertOperations> experts() = 0;

  /// picked[i] = all[indices[i]], or zeros where the index is negative.
  virtual void gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) = 0;
  /// all[indices[i]] = picked[i], except where the index is negative.
  virtual void scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) = 0;
  virtual void cross_entropy(const CrossEntropy& loss) = 0;

  /// Adds up a [1, count] f32 tensor into one f64.
  virtual void accumulate(const Tensor& values, Summand summand, const Tensor& total) = 0;
  /// Also refreshes the working weights and clears the gradient.
  virtual void update(const TrainedState& state, const AdamWStep& step) = 0;

  Profile* profile = nullptr;  ///< null unless the backend is being profiled
};

std::vector<float> download_floats(Backend& backend, const Tensor& source);
/// Converts on the host, then uploads.
void upload_as(Backend& backend, const void* source, DType source_type, const Tensor& destination);

}  // namespace pptrain
