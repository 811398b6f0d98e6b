#pragma once

#include <map>

#include "pptrain/model/cost.hpp"
#include "pptrain/model/offloaded_update.hpp"
#include "pptrain/model/placement.hpp"

namespace pptrain {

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
  int layer = 0;
  OptimizerGroup group;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;  ///< then several tensors may lie side by side, each with an equal share of the columns
  bool in_fp32 = false;     ///< passes read its master weights
  int64_t stacked = 1;      ///< of so many matrices, one below the other, which are each transposed on their own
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
  /// `specs` are in the order of their layers. With `offload_piece`, the master weights and the moments stay in host
  /// memory, and pass the device so many at a time.
  ParameterStore(const Placement& place, const std::vector<ParameterSpec>& specs, int64_t offload_piece);

  /// The matrix that holds this tensor.
  Parameter operator[](const std::string& name) const;
  /// Of all parameters, as [1, count].
  const Tensor& gradient() const { return state_.gradient; }
  void clear(Backend& backend) const;
  /// If the state is offloaded, the update goes on after this. A layer's Parameters may then be used only after
  /// `await_update`, and gradient() after `finish_update`. The store's other calls see to that themselves.
  void start_update(Backend& backend, const OptimizerSteps& steps) const;
  void await_update(int layer) const;
  void finish_update() const;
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
    int64_t stacked;

    /// Calls `visit` with each value's index here, and in the shape in which it is saved.
    template <class Visit>
    void for_each_value(const MatrixShape& tensor, const Visit& visit) const;
    Tensor in(const Tensor& flat) const { return flat.column_range(offset, rows * columns).reshaped(rows, columns); }
  };
  std::vector<OffloadedUpdate::Piece> cut_into_pieces(const std::vector<ParameterSpec>& specs, int64_t size) const;
  std::vector<float> fetch(Backend& backend, const Tensor& stored) const;
  bool is_offloaded() const { return offloaded_ != nullptr; }

  TrainedState state_;
  std::vector<TrainedState> groups_;
  std::unique_ptr<OffloadedUpdate> offloaded_;
  std::vector<Tensor> read_by_passes_;
  std::map<std::string, Location> locations_;
};

}  // namespace pptrain
