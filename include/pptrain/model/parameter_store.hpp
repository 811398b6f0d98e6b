#pragma once

#include <map>

#include "pptrain/model/cost.hpp"
#include "pptrain/model/placement.hpp"

namespace pptrain {

using CopyStreams = std::array<std::unique_ptr<CopyStream>, 2>;

/// Parameters that share a learning rate.
enum class OptimizerGroup : uint8_t {
  base_rate,
  lora_plus,  ///< the B matrices and DoRA's magnitudes
};
inline constexpr std::array optimizer_groups{OptimizerGroup::base_rate, OptimizerGroup::lora_plus};
/// By OptimizerGroup.
using OptimizerSteps = std::array<AdamWStep, optimizer_groups.size()>;

/// The master weights, or one of AdamW's moments.
using StateMember = Tensor TrainedState::*;

/// A matrix on the device, and the named tensors that it holds.
struct ParameterSpec {
  std::vector<std::string> names;
  OptimizerGroup group;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;  ///< then several tensors may lie side by side, each with an equal share of the columns
  bool in_fp32 = false;     ///< passes read its master weights
};

struct Parameter {
  Tensor value;     ///< what passes read
  Tensor gradient;  ///< f32
};

/// What the passes read of a store, in host memory.
using ParameterSnapshot = std::vector<std::vector<std::byte>>;

/// Trained numbers by name. They lie in flat tensors, so that one operation covers a whole group.
class ParameterStore {
 public:
  /// With `offload_piece`, the master weights and the moments stay in host memory, and pass the device so many at a
  /// time.
  ParameterStore(const Placement& place, const std::vector<ParameterSpec>& specs, int64_t offload_piece);

  /// The matrix that holds this tensor.
  Parameter operator[](const std::string& name) const;
  /// Of all parameters, as [1, count].
  const Tensor& gradient() const { return state_.gradient; }
  void clear(Backend& backend) const;
  /// Offloaded state passes the device on the two copy streams in turn.
  void update(Backend& backend, const OptimizerSteps& steps, const CopyStreams& copy_streams) const;
  Costs update_cost() const;

  /// Both use the shape in which the tensor is saved.
  void write(Backend& backend, StateMember member, const MatrixShape& tensor, std::span<const float> values) const;
  std::vector<float> read(Backend& backend, StateMember member, const MatrixShape& tensor) const;
  ParameterSnapshot snapshot(Backend& backend) const;
  void restore(Backend& backend, const ParameterSnapshot& snapshot) const;

 private:
  struct Location {
    int64_t offset;
    int64_t rows;
    int64_t columns;
    std::optional<int64_t> first_column;  ///< of a transposed tensor
    bool in_fp32;

    /// Calls `visit` with each value's index here, and in the shape in which it is saved.
    template <class Visit>
    void for_each_value(const MatrixShape& tensor, const Visit& visit) const;
    Tensor in(const Tensor& flat) const { return flat.column_range(offset, rows * columns).reshaped(rows, columns); }
  };
  void update_offloaded(Backend& backend, const TrainedState& state, const AdamWStep& step,
                        const CopyStreams& copy_streams) const;
  std::vector<float> fetch(Backend& backend, const Tensor& stored) const;
  bool is_offloaded() const { return !pieces_.empty(); }

  TrainedState state_;
  std::vector<TrainedState> groups_;
  std::vector<TrainedState> pieces_;  ///< on the device, if the state is not
  std::vector<Tensor> read_by_passes_;
  std::map<std::string, Location> locations_;
};

}  // namespace pptrain
