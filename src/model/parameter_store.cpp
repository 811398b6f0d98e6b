#include "pptrain/model/parameter_store.hpp"

#include <algorithm>

#include "pptrain/backend/profile.hpp"

namespace pptrain {
namespace {

/// What lies on the host, if any of it does.
constexpr std::array movable{&TrainedState::master, &TrainedState::mean, &TrainedState::variance};
// Each parameter fills whole units of the arena, so that the planner can add up the layers' bytes.
constexpr int64_t alignment = 128;

}  // namespace

ParameterStore::ParameterStore(const Placement& place, const std::vector<ParameterSpec>& specs, int64_t offload_piece) {
  std::vector<int64_t> group_starts{0};
  for (const OptimizerGroup group : optimizer_groups) {
    int64_t& end = group_starts.emplace_back(int64_t{group_starts.back()});
    for (const ParameterSpec& spec : specs) {
      if (spec.group != group) continue;
      for (int64_t i = 0; i < std::ssize(spec.names); ++i) {
        const auto first_column =
            spec.transposed ? std::optional(i * spec.columns / std::ssize(spec.names)) : std::nullopt;
        locations_[spec.names[i]] = {end, spec.rows, spec.columns, first_column, spec.in_fp32};
      }
      end += round_up(spec.rows * spec.columns, alignment);
    }
  }
  const auto flat = [&](Arena& arena, DType type) {
    return arena.take(Purpose::adapter, type, 1, group_starts.back());
  };
  const bool offloaded = offload_piece > 0;
  for (const auto member : movable) state_.*member = flat(offloaded ? place.host_arena : place.arena, DType::f32);
  state_.gradient = flat(place.arena, DType::f32);
  const bool works_on_master = place.precision == DType::f32 && !offloaded;
  state_.working = works_on_master ? state_.master : flat(place.arena, place.precision);
  for (size_t group = 0; group < optimizer_groups.size(); ++group)
    groups_.push_back(state_.part(group_starts[group], group_starts[group + 1] - group_starts[group]));

  read_by_passes_ = {state_.working};
  if (!works_on_master && std::ranges::any_of(specs, &ParameterSpec::in_fp32)) read_by_passes_.push_back(state_.master);
  pieces_.resize(offloaded ? std::tuple_size_v<CopyStreams> : 0);
  for (TrainedState& piece : pieces_) {
    for (const auto member : movable) piece.*member = place.arena.take(Purpose::adapter, DType::f32, 1, offload_piece);
  }
}

Parameter ParameterStore::operator[](const std::string& name) const {
  const Location& location = locations_.at(name);
  return {location.in(location.in_fp32 ? state_.master : state_.working), location.in(state_.gradient)};
}

void ParameterStore::update(Backend& backend, const OptimizerSteps& steps, const CopyStreams& copy_streams) const {
  const ProfileScope scope(backend, labels::optimizer);
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (groups_[group].gradient.empty()) continue;
    is_offloaded() ? update_offloaded(backend, groups_[group], steps[group], copy_streams)
                   : backend.update(groups_[group], steps[group]);
  }
}

Costs ParameterStore::update_cost() const {
  // It reads and writes the gradient, the master weights and both moments.
  return {{labels::optimizer, static_cast<double>(8 * state_.master.bytes())}};
}

void ParameterStore::update_offloaded(Backend& backend, const TrainedState& state, const AdamWStep& step,
                                      const CopyStreams& copy_streams) const {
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

void ParameterStore::clear(Backend& backend) const {
  backend.zero(state_.gradient);
  backend.zero(state_.working);
  backend.finish();
  for (const auto member : movable) {
    const Tensor& flat = state_.*member;
    is_offloaded() ? void(std::fill_n(flat.row<float>(), flat.columns, 0)) : backend.zero(flat);
  }
}

std::vector<float> ParameterStore::fetch(Backend& backend, const Tensor& stored) const {
  std::vector<float> values(stored.count());
  if (is_offloaded()) {
    backend.finish();
    std::copy_n(stored.row<float>(), values.size(), values.begin());
  } else {
    backend.download(stored, values.data());
  }
  return values;
}

template <class Visit>
void ParameterStore::Location::for_each_value(const MatrixShape& tensor, const Visit& visit) const {
  // In strips, a transposition uses each cache line whole on both sides.
  constexpr int64_t strip = 16;
  for (int64_t first = 0; first < tensor.columns; first += strip) {
    for (int64_t row = 0; row < tensor.rows; ++row) {
      for (int64_t column = first; column < std::min(first + strip, tensor.columns); ++column)
        visit(first_column ? column * columns + *first_column + row : row * columns + column,
              row * tensor.columns + column);
    }
  }
}

void ParameterStore::write(Backend& backend, StateMember member, const MatrixShape& tensor,
                           std::span<const float> values) const {
  const Location& location = locations_.at(tensor.name);
  const Tensor stored = location.in(state_.*member);
  std::vector<float> all = fetch(backend, stored);
  location.for_each_value(tensor, [&](int64_t here, int64_t there) { all[here] = values[there]; });
  is_offloaded() ? void(std::ranges::copy(all, stored.row<float>())) : backend.upload(all.data(), stored);
  if (member == &TrainedState::master) upload_as(backend, all.data(), DType::f32, location.in(state_.working));
}

std::vector<float> ParameterStore::read(Backend& backend, StateMember member, const MatrixShape& tensor) const {
  const Location& location = locations_.at(tensor.name);
  std::vector<float> all = fetch(backend, location.in(state_.*member));
  if (!location.first_column && std::ssize(all) == tensor.rows * tensor.columns) return all;
  std::vector<float> values(tensor.rows * tensor.columns);
  location.for_each_value(tensor, [&](int64_t here, int64_t there) { values[there] = all[here]; });
  return values;
}

ParameterSnapshot ParameterStore::snapshot(Backend& backend) const {
  ParameterSnapshot snapshot;
  for (const Tensor& flat : read_by_passes_) backend.download(flat, snapshot.emplace_back(flat.bytes()).data());
  return snapshot;
}

void ParameterStore::restore(Backend& backend, const ParameterSnapshot& snapshot) const {
  for (size_t i = 0; i < snapshot.size(); ++i) backend.upload(snapshot[i].data(), read_by_passes_[i]);
}

}  // namespace pptrain
