#pragma once

#include <map>

#include "pptrain/model/setup.hpp"

namespace pptrain {

using CopyStreams = std::array<std::unique_ptr<CopyStream>, 2>;

using StateMember = Tensor TrainedState::*;

struct Parameter {
  Tensor value;     ///< in the device's precision
  Tensor gradient;  ///< f32
};

/// What the passes read of an adapter, in host memory.
using AdapterSnapshot = std::vector<std::vector<std::byte>>;

/// The trained numbers of one rank, in flat tensors so that one operation covers them all, and by name.
class AdapterStore {
 public:
  /// With `state_on_host`, only the working weights and the gradient stay on the device.
  AdapterStore(const Placement& place, int layers, bool state_on_host);

  /// The A matrices of a product's projections, transposed and side by side.
  Parameter take_stacked_a(std::span<const Projection> projections, int layer);
  Parameter take_b(const Projection& projection, int layer);

  /// As [1, outputs] in f32, since they start far from 0 and change little.
  Parameter take_magnitudes(const Projection& projection, int layer);

  const Tensor& gradient() const { return state_.gradient; }
  void clear(Backend& backend) const;
  /// State that is on the host passes the device in pieces, on the two shuttles in turn.
  void update(Backend& backend, const AdamWStep& for_a, const AdamWStep& for_others,
              const CopyStreams& copy_streams) const;
  /// Both use the shape that PEFT stores. `member` is the master weights or one of AdamW's moments.
  void write(Backend& backend, StateMember member, const MatrixShape& tensor, std::span<const float> values) const;
  std::vector<float> read(Backend& backend, StateMember member, const MatrixShape& tensor) const;
  AdapterSnapshot snapshot(Backend& backend) const;
  void restore(Backend& backend, const AdapterSnapshot& snapshot) const;

 private:
  struct Place {
    int64_t offset;
    int64_t rows;
    int64_t columns;
    std::optional<int64_t> first_column;  ///< of an A among those that are stacked here

    /// Calls `visit` with each value's index here, and in the shape that PEFT stores.
    template <class Visit>
    void for_each_value(const MatrixShape& tensor, const Visit& visit) const;
    Tensor in(const Tensor& flat) const { return flat.column_range(offset, rows * columns).reshaped(rows, columns); }
  };
  Parameter parameter_at(const Place& place) const { return {place.in(state_.working), place.in(state_.gradient)}; }
  static Place take(int64_t& taken, int64_t rows, int64_t columns);
  void update_part(Backend& backend, const TrainedState& part, const AdamWStep& step,
                   const CopyStreams& copy_streams) const;
  std::vector<float> fetch(Backend& backend, const Tensor& stored) const;

  const ModelSpec* spec_;
  int64_t rank_;
  TrainedState state_;
  std::vector<Tensor> read_by_passes_;
  std::vector<TrainedState> pieces_;  ///< on the device, if the state is not
  int64_t a_count_ = 0;               ///< the A matrices come first
  int64_t taken_for_a_ = 0;
  int64_t taken_for_others_ = 0;
  std::map<std::string, Place> places_;
};

/// PEFT's default: A uniform within 1 / sqrt(inputs), and B zero.
std::vector<float> initial_values(const AdapterTensor& tensor, uint64_t seed);

}  // namespace pptrain
