#include "pptrain/model/adapter_store.hpp"

#include <algorithm>
#include <utility>

namespace pptrain {

namespace {

constexpr int64_t largest_piece = mebibyte;

/// What lies on the host, if any of it does.
constexpr std::array movable{&TrainedState::master, &TrainedState::mean, &TrainedState::variance};

}  // namespace

AdapterStore::AdapterStore(const Placement& place, int layers, bool state_on_host)
    : spec_(&place.model.spec), rank_(place.model.stored_rank()) {
  // Rounded to the arena's alignment, so that every layer costs the same.
  const auto [a, others] = place.model.trained_by_rate();
  const int64_t per_layer = round_up(a, 128) + round_up(others, 128);
  taken_for_others_ = a_count_ = layers * round_up(a, 128);
  const auto flat = [&](Arena& arena, DType type) { return arena.take(Purpose::adapter, type, 1, layers * per_layer); };
  for (const auto member : movable) state_.*member = flat(state_on_host ? place.host_arena : place.arena, DType::f32);
  state_.gradient = flat(place.arena, DType::f32);
  state_.working = place.precision == DType::f32 && !state_on_host ? state_.master : flat(place.arena, place.precision);
  read_by_passes_ = {state_.working};
  if (place.model.adapter.dora && state_.master.data != state_.working.data) read_by_passes_.push_back(state_.master);
  pieces_.resize(state_on_host ? std::tuple_size_v<CopyStreams> : 0);
  for (TrainedState& piece : pieces_) {
    for (const auto member : movable) {
      piece.*member = place.arena.take(Purpose::adapter, DType::f32, 1, std::min(largest_piece, per_layer / 16 * 8));
    }
  }
}

void AdapterStore::update(Backend& backend, const AdamWStep& for_a, const AdamWStep& for_others,
                          const CopyStreams& copy_streams) const {
  update_part(backend, state_.part(0, a_count_), for_a, copy_streams);
  update_part(backend, state_.part(a_count_, state_.master.columns - a_count_), for_others, copy_streams);
}

void AdapterStore::update_part(Backend& backend, const TrainedState& state, const AdamWStep& step,
                               const CopyStreams& copy_streams) const {
  if (pieces_.empty()) return backend.update(state, step);
  const int64_t size = pieces_[0].master.columns;
  const int64_t count = divide_up(state.master.columns, size);
  const auto stored = [&](int64_t index) {
    return state.part(index * size, std::min(size, state.master.columns - index * size));
  };
  const auto on_device = [&](int64_t index) {
    TrainedState part = stored(index);
    for (const auto member : movable)
      part.*member = (pieces_[index % 2].*member).column_range(0, part.gradient.columns);
    return part;
  };
  const auto move = [&](int64_t index, const TrainedState& from, const TrainedState& to) {
    for (const auto member : movable) copy_streams[index % 2]->copy(from.*member, to.*member);
  };
  move(0, stored(0), on_device(0));
  for (int64_t index = 0; index < count; ++index) {
    if (index + 1 < count) move(index + 1, stored(index + 1), on_device(index + 1));
    copy_streams[index % 2]->acquire();
    backend.update(on_device(index), step);
    move(index, on_device(index), stored(index));
  }
  for (const auto& copy_stream : copy_streams) copy_stream->acquire();
}

AdapterStore::Place AdapterStore::take(int64_t& taken, int64_t rows, int64_t columns) {
  return {std::exchange(taken, taken + rows * columns), rows, columns, std::nullopt};
}

Parameter AdapterStore::take_stacked_a(std::span<const Projection> projections, int layer) {
  Place stacked = take(taken_for_a_, projections.empty() ? 0 : projections[0].inputs, std::ssize(projections) * rank_);
  for (int64_t i = 0; i < std::ssize(projections); ++i) {
    stacked.first_column = i * rank_;
    places_[adapter_tensor_name(*spec_, projections[i], layer, LoraFactor::a)] = stacked;
  }
  return parameter_at(stacked);
}

Parameter AdapterStore::take_b(const Projection& projection, int layer) {
  return parameter_at(places_[adapter_tensor_name(*spec_, projection, layer, LoraFactor::b)] =
                          take(taken_for_others_, projection.outputs, rank_));
}

Parameter AdapterStore::take_magnitudes(const Projection& projection, int layer) {
  const Place place = places_[adapter_tensor_name(*spec_, projection, layer, LoraFactor::magnitudes)] =
      take(taken_for_others_, 1, projection.outputs);
  return {place.in(state_.master), place.in(state_.gradient)};
}

void AdapterStore::clear(Backend& backend) const {
  backend.zero(state_.gradient);
  backend.zero(state_.working);
  backend.finish();
  for (const auto member : movable) {
    const Tensor& flat = state_.*member;
    pieces_.empty() ? backend.zero(flat) : void(std::fill_n(flat.row<float>(), flat.columns, 0));
  }
}

std::vector<float> AdapterStore::fetch(Backend& backend, const Tensor& stored) const {
  std::vector<float> values(stored.count());
  if (pieces_.empty()) {
    backend.download(stored, values.data());
  } else {
    backend.finish();
    std::copy_n(stored.row<float>(), values.size(), values.begin());
  }
  return values;
}

template <class Visit>
void AdapterStore::Place::for_each_value(const MatrixShape& tensor, const Visit& visit) const {
  // An A is transposed. In strips, both sides use each line of the cache whole.
  constexpr int64_t strip = 16;
  for (int64_t first = 0; first < tensor.columns; first += strip) {
    for (int64_t row = 0; row < tensor.rows; ++row) {
      for (int64_t column = first; column < std::min(first + strip, tensor.columns); ++column)
        visit(first_column ? column * columns + *first_column + row : row * columns + column,
              row * tensor.columns + column);
    }
  }
}

void AdapterStore::write(Backend& backend, StateMember member, const MatrixShape& tensor,
                         std::span<const float> values) const {
  const Place& place = places_.at(tensor.name);
  const Tensor stored = place.in(state_.*member);
  std::vector<float> all = fetch(backend, stored);
  place.for_each_value(tensor, [&](int64_t here, int64_t there) { all[here] = values[there]; });
  pieces_.empty() ? backend.upload(all.data(), stored) : void(std::ranges::copy(all, stored.row<float>()));
  if (member == &TrainedState::master) upload_as(backend, all.data(), DType::f32, place.in(state_.working));
}

std::vector<float> AdapterStore::read(Backend& backend, StateMember member, const MatrixShape& tensor) const {
  const Place& place = places_.at(tensor.name);
  std::vector<float> all = fetch(backend, place.in(state_.*member));
  if (!place.first_column && std::ssize(all) == tensor.rows * tensor.columns) return all;
  std::vector<float> values(tensor.rows * tensor.columns);
  place.for_each_value(tensor, [&](int64_t here, int64_t there) { values[there] = all[here]; });
  return values;
}

AdapterSnapshot AdapterStore::snapshot(Backend& backend) const {
  AdapterSnapshot snapshot;
  for (const Tensor& flat : read_by_passes_) backend.download(flat, snapshot.emplace_back(flat.bytes()).data());
  return snapshot;
}

void AdapterStore::restore(Backend& backend, const AdapterSnapshot& snapshot) const {
  for (size_t i = 0; i < snapshot.size(); ++i) backend.upload(snapshot[i].data(), read_by_passes_[i]);
}

std::vector<float> initial_values(const AdapterTensor& tensor, uint64_t seed) {
  std::vector<float> values(tensor.shape.rows * tensor.shape.columns);
  if (tensor.factor != LoraFactor::a) return values;
  const RandomKey key = random_key(seed, tensor.shape.name);
  const float bound = 1.0F / std::sqrt(static_cast<float>(tensor.shape.columns));
  for (size_t i = 0; i < values.size(); ++i) values[i] = key.with(i).uniform() * bound;
  return values;
}

}  // namespace pptrain
