#include "pptrain/model/parameter_store.hpp"

#include <algorithm>

#include "pptrain/backend/profile.hpp"

namespace pptrain {
namespace {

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
        locations_[spec.names[i]] = {end, spec.rows, spec.columns, first_column, spec.in_fp32, spec.stacked};
      }
      end += round_up(spec.rows * spec.columns, alignment);
    }
  }
  const auto flat = [&](Arena& arena, DType type) {
    return arena.take(Purpose::adapter, type, 1, group_starts.back());
  };
  const bool offloaded = offload_piece > 0;
  for (const auto member : offloaded_members)
    state_.*member = flat(offloaded ? place.host_arena : place.arena, DType::f32);
  state_.gradient = flat(place.arena, DType::f32);
  const bool works_on_master = place.precision == DType::f32 && !offloaded;
  state_.working = works_on_master ? state_.master : flat(place.arena, place.precision);
  for (size_t group = 0; group < optimizer_groups.size(); ++group)
    groups_.push_back(state_.part(group_starts[group], group_starts[group + 1] - group_starts[group]));

  read_by_passes_ = {state_.working};
  if (!works_on_master && std::ranges::any_of(specs, &ParameterSpec::in_fp32)) read_by_passes_.push_back(state_.master);
  if (offloaded)
    offloaded_ = std::make_unique<OffloadedUpdate>(place.arena, offload_piece, cut_into_pieces(specs, offload_piece));
}

std::vector<OffloadedUpdate::Piece> ParameterStore::cut_into_pieces(const std::vector<ParameterSpec>& specs,
                                                                    int64_t size) const {
  std::vector<OffloadedUpdate::Piece> pieces;
  for (size_t group = 0; group < groups_.size(); ++group) {
    const TrainedState& whole = groups_[group];
    int64_t first = 0;
    int64_t end = 0;  // of the parameters so far
    for (const ParameterSpec& spec : specs) {
      if (spec.group == optimizer_groups[group]) end += round_up(spec.rows * spec.columns, alignment);
      for (; first < end; first += size)
        pieces.push_back({whole.part(first, std::min(size, whole.master.columns - first)), group, spec.layer});
    }
  }
  return pieces;
}

Parameter ParameterStore::operator[](const std::string& name) const {
  const Location& location = locations_.at(name);
  return {location.in(location.in_fp32 ? state_.master : state_.working), location.in(state_.gradient)};
}

void ParameterStore::start_update(Backend& backend, const OptimizerSteps& steps) const {
  if (is_offloaded()) return offloaded_->start(backend, steps);
  const ProfileScope scope(backend, labels::optimizer);
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (!groups_[group].gradient.empty()) backend.update(groups_[group], steps[group]);
  }
}

void ParameterStore::await_update(int layer) const {
  if (is_offloaded()) offloaded_->advance_through(layer);
}

void ParameterStore::finish_update() const {
  if (is_offloaded()) offloaded_->finish();
}

Costs ParameterStore::update_cost() const {
  // It reads and writes the gradient, the master weights and both moments.
  return {{labels::optimizer, static_cast<double>(8 * state_.master.bytes())}};
}

void ParameterStore::clear(Backend& backend) const {
  finish_update();
  backend.zero(state_.gradient);
  backend.zero(state_.working);
  backend.finish();
  for (const auto member : offloaded_members) {
    const Tensor& flat = state_.*member;
    is_offloaded() ? void(std::fill_n(flat.row<float>(), flat.columns, 0)) : backend.zero(flat);
  }
}

std::vector<float> ParameterStore::fetch(Backend& backend, const Tensor& stored) const {
  std::vector<float> values(stored.count());
  if (is_offloaded()) {
    finish_update();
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
  const int64_t matrix_rows = tensor.rows / stacked;
  for (int64_t first = 0; first < tensor.columns; first += strip) {
    for (int64_t row = 0; row < tensor.rows; ++row) {
      const int64_t row_start = first_column
                                    ? row / matrix_rows * tensor.columns * columns + *first_column + row % matrix_rows
                                    : row * columns;
      for (int64_t column = first; column < std::min(first + strip, tensor.columns); ++column)
        visit(row_start + column * (first_column ? columns : 1), row * tensor.columns + column);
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
  finish_update();
  ParameterSnapshot snapshot;
  for (const Tensor& flat : read_by_passes_) backend.download(flat, snapshot.emplace_back(flat.bytes()).data());
  return snapshot;
}

void ParameterStore::restore(Backend& backend, const ParameterSnapshot& snapshot) const {
  finish_update();
  for (size_t i = 0; i < snapshot.size(); ++i) backend.upload(snapshot[i].data(), read_by_passes_[i]);
}

}  // namespace pptrain
