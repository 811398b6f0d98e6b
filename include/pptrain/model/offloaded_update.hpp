#pragma once

#include "pptrain/backend/arena.hpp"
#include "pptrain/backend/backend.hpp"

namespace pptrain {

using CopyStreams = std::array<std::unique_ptr<CopyStream>, 2>;

/// What lies on the host, if any of the trained state does.
inline constexpr std::array offloaded_members{&TrainedState::master, &TrainedState::mean, &TrainedState::variance};

/// AdamW for state in host memory, which passes the device a piece at a time, through two buffers in turn.
///
/// A layer needs its new weights only when the next forward pass gets to it. So an update goes on during that pass, and
/// the pieces of the next layer cross the link while this one is computed.
class OffloadedUpdate {
 public:
  struct Piece {
    TrainedState stored;
    size_t group;     ///< which of the steps it takes
    int first_layer;  ///< that has weights in it
  };

  /// No piece is larger than `piece_size`.
  OffloadedUpdate(Arena& arena, int64_t piece_size, std::vector<Piece> pieces);

  void start(Backend& backend, std::span<const AdamWStep> steps);
  /// Operations from here on see the new weights of the layers up to this one, and their cleared gradient.
  void advance_through(int layer);
  /// The same for all layers, and for the state in host memory.
  void finish();

 private:
  TrainedState on_device(size_t piece) const;
  void move(size_t piece, const TrainedState& from, const TrainedState& to) const;
  void fetch(size_t piece) const;

  std::vector<Piece> pieces_;  ///< by their first layer
  std::array<TrainedState, std::tuple_size_v<CopyStreams>> buffers_;
  CopyStreams copy_streams_;
  Backend* backend_ = nullptr;  ///< null unless an update is under way
  std::vector<AdamWStep> steps_;
  size_t next_ = 0;
};

}  // namespace pptrain
