#include "pptrain/pipeline/weight_stream.hpp"

#include <utility>

namespace pptrain {

WeightStream::WeightStream(Backend& backend, std::span<const StreamedLayer> layers)
    : layers_(layers), copy_streams_{backend.make_copy_stream(), backend.make_copy_stream()} {}

int WeightStream::place_from(int layer) const {
  return static_cast<int>(std::ranges::lower_bound(layers_, layer, {}, &StreamedLayer::index) - layers_.begin());
}

void WeightStream::store(int layer) {
  const int place = place_from(layer);
  if (!is_at(place, layer)) return;
  CopyStream& stream = *copy_streams_[place % buffer_count];
  stream.copy(layers_[place].on_device, layers_[place].on_host);
  stream.acquire();  // a later layer is loaded into the same buffer
  held_[place % buffer_count] = place;
}

// A copy starts after the operations so far, which include all of the buffer's last layer.
void WeightStream::start_copy(int place) {
  if (place < 0 || place >= std::ssize(layers_) || std::exchange(held_[place % buffer_count], place) == place) return;
  copy_streams_[place % buffer_count]->copy(layers_[place].on_host, layers_[place].on_device);
}

void WeightStream::await(int layer, Direction direction) {
  const int place = place_from(layer);
  if (is_at(place, layer)) {
    start_copy(place);
    copy_streams_[place % buffer_count]->acquire();
  }
  start_copy(direction == Direction::forward ? place_from(layer + 1) : place - 1);
}

}  // namespace pptrain
