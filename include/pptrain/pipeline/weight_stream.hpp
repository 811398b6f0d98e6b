#pragma once

#include "pptrain/model/offloaded_update.hpp"

namespace pptrain {

/// The frozen matrices of a layer that does not keep them on the device.
struct StreamedLayer {
  int index;
  Tensor on_host;
  Tensor on_device;  ///< shared with every second streamed layer of the stage
};

/// Brings each streamed layer's matrices to the device while the layers before it compute. They pass through two
/// buffers in turn, and what a buffer still holds is not copied again.
class WeightStream {
 public:
  static constexpr int buffer_count = std::tuple_size_v<CopyStreams>;

  /// `layers` are in the model's order.
  WeightStream(Backend& backend, std::span<const StreamedLayer> layers);

  /// After any layer was loaded.
  void store(int layer);
  /// Before any layer's operations, in a pass that goes through the layers in `direction`.
  void await(int layer, Direction direction);

 private:
  /// The place in `layers_` of the first one from `layer` on.
  int place_from(int layer) const;
  bool is_at(int place, int layer) const { return place < std::ssize(layers_) && layers_[place].index == layer; }
  void start_copy(int place);

  std::span<const StreamedLayer> layers_;
  CopyStreams copy_streams_;
  std::array<int, buffer_count> held_{-1, -1};  ///< the place of the layer that each buffer has or is getting
};

}  // namespace pptrain
