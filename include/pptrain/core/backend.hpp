#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "pptrain/core/adamw.hpp"
#include "pptrain/core/operations.hpp"

namespace pptrain {

enum class DeviceKind : uint8_t { cpu, cuda };

/// What the planner must know about a kind of device without having one.
struct DeviceTraits {
  DType precision;             ///< of activations and unquantized weights
  int64_t row_multiple;        ///< operations take token counts that are multiples of this
  int64_t reserved_bytes;      ///< memory that a rank uses outside its arena
  int64_t micro_batch_tokens;  ///< past this size, a micro-batch gains little speed

  int64_t expansion_bytes;  ///< scratch for a slice of expanded weights
};
DeviceTraits traits_of(DeviceKind kind);

using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

using Timestamp = std::function<double()>;

/// Copies between one device buffer and pinned host memory, beside the operations.
class Shuttle {
 public:
  Shuttle() = default;
  Shuttle(const Shuttle&) = delete;
  Shuttle& operator=(const Shuttle&) = delete;
  virtual ~Shuttle() = default;

  /// Starts after the operations and the copies so far. Both tensors are dense.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  /// Operations from here on wait for this shuttle's copies.
  virtual void acquire() = 0;
};

/// One device. Operations run in the order of the calls, perhaps after they return, and give the same bits for
/// the same input. Activations have the device's precision, and widths that are multiples of 8.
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
  virtual std::unique_ptr<Shuttle> make_shuttle() = 0;

  /// `source` may be reused as soon as this returns. Copies and `zero` take dense tensors.
  virtual void upload(const void* source, const Tensor& destination) = 0;
  /// Waits for all earlier operations.
  virtual void download(const Tensor& source, void* destination) = 0;
  virtual void finish() = 0;
  /// The device's time in seconds when it gets to this point. Ask for it after the next `finish`.
  virtual Timestamp stamp() = 0;
  /// Names the operations up to the next call for a profiler. An empty name ends the range.
  virtual void name_range(const std::string& name) = 0;
  virtual void zero(const Tensor& tensor) = 0;

  /// `weights` has the type of the matrix's scales.
  virtual void quantize(const Tensor& weights, const FrozenMatrix& matrix) = 0;
  virtual void expand(const FrozenMatrix& matrix, const Tensor& weights) = 0;
  /// `result` may be f32 on any device.
  virtual void multiply(const Factor& left, const Factor& right, float scale, const Tensor& result, Write write) = 0;
  /// Forward: input x matrix^T. Backward: input x matrix. With Write::add, `result` holds the LoRA term.
  Pending multiply_frozen(const Operand& input, const FrozenMatrix& matrix, Direction direction, const Tensor& scratch,
                          const Tensor& result, Write write);

  virtual void add(const Tensor& residual, const Pending& branch, const Tensor& sum) = 0;
  virtual void normalize(const Tensor& input, const RmsNorm& norm, const Operand& output) = 0;
  virtual void add_normalize(const Tensor& residual, const Pending& branch, const Tensor& sum, const RmsNorm& norm,
                             const Operand& output) = 0;
  /// Adds to `input_gradient`, which holds the residual's.
  virtual void normalize_backward(const Tensor& input, const RmsNorm& norm, const Pending& output_gradient,
                                  const Operand& input_gradient) = 0;

  /// Rotates the queries and keys in place; backward, their gradients.
  virtual void rotate(const Pending& qkv, const Rotation& rotation, Direction direction) = 0;
  virtual void attend(const Attention& attention) = 0;
  virtual void attend_backward(const Attention& attention, const AttentionGradients& gradients) = 0;

  /// silu(left half) * right half.
  virtual void gate(const Pending& gate_up, const Operand& output) = 0;
  /// Replaces `gate_up` by its gradient.
  virtual void gate_backward(const Pending& output_gradient, const Operand& gate_up) = 0;

  virtual void drop(const Tensor& input, const Dropout& dropout, const Tensor& output, Write write) = 0;

  /// picked[i] = all[indices[i]], or zeros where the index is negative.
  virtual void gather_rows(const Tensor& all, const Tensor& indices, const Tensor& picked) = 0;
  /// all[indices[i]] = picked[i], except where the index is negative.
  virtual void scatter_rows(const Tensor& picked, const Tensor& indices, const Tensor& all) = 0;
  virtual void cross_entropy(const CrossEntropy& loss) = 0;

  /// Adds up a [1, count] f32 tensor into one f64.
  virtual void accumulate(const Tensor& values, Summand summand, const Tensor& total) = 0;
  /// Also refreshes the working weights and clears the gradient.
  virtual void update(const TrainedState& state, const AdamWStep& step) = 0;
};

/// Converts on the host, then uploads.
void upload_as(Backend& backend, const void* source, DType source_type, const Tensor& destination);

}  // namespace pptrain
