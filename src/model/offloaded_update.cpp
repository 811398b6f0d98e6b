#include "pptrain/model/offloaded_update.hpp"

#include <algorithm>

#include "pptrain/backend/profile.hpp"

namespace pptrain {

OffloadedUpdate::OffloadedUpdate(Arena& arena, int64_t piece_size, std::vector<Piece> pieces)
    : pieces_(std::move(pieces)) {
  std::ranges::stable_sort(pieces_, {}, &Piece::first_layer);
  for (TrainedState& buffer : buffers_) {
    for (const auto member : offloaded_members)
      buffer.*member = arena.take(Purpose::adapter, DType::f32, 1, piece_size);
  }
}

TrainedState OffloadedUpdate::on_device(size_t piece) const {
  TrainedState state = pieces_[piece].stored;
  for (const auto member : offloaded_members)
    state.*member = (buffers_[piece % buffers_.size()].*member).column_range(0, state.gradient.columns);
  return state;
}

void OffloadedUpdate::move(size_t piece, const TrainedState& from, const TrainedState& to) const {
  for (const auto member : offloaded_members) copy_streams_[piece % buffers_.size()]->copy(from.*member, to.*member);
}

void OffloadedUpdate::fetch(size_t piece) const {
  if (piece < pieces_.size()) move(piece, pieces_[piece].stored, on_device(piece));
}

void OffloadedUpdate::start(Backend& backend, std::span<const AdamWStep> steps) {
  finish();
  for (auto& copy_stream : copy_streams_) {
    if (!copy_stream) copy_stream = backend.make_copy_stream();
  }
  backend_ = &backend;
  steps_.assign(steps.begin(), steps.end());
  next_ = 0;
  for (size_t piece = 0; piece < buffers_.size(); ++piece) fetch(piece);
}

void OffloadedUpdate::advance_through(int layer) {
  for (; backend_ && next_ < pieces_.size() && pieces_[next_].first_layer <= layer; ++next_) {
    const ProfileScope scope(*backend_, labels::optimizer);
    copy_streams_[next_ % buffers_.size()]->acquire();
    backend_->update(on_device(next_), steps_[pieces_[next_].group]);
    move(next_, on_device(next_), pieces_[next_].stored);
    fetch(next_ + buffers_.size());
  }
}

void OffloadedUpdate::finish() {
  if (!backend_) return;
  advance_through(INT32_MAX);
  for (const auto& copy_stream : copy_streams_) copy_stream->acquire();
  backend_ = nullptr;
}

}  // namespace pptrain
