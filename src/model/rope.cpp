#include "pptrain/model/rope.hpp"

#include <cmath>

namespace pptrain {

RopeTables::RopeTables(const Placement& place) : positions_(place.positions()) {
  for (const RopeSpec& spec : place.model.spec.ropes()) {
    const int64_t rows = spec.is_long(positions_) ? 2 * positions_ : positions_;
    tables_.push_back({spec, place.arena.take(Purpose::scratch, DType::f32, rows, 2 * std::ssize(spec.frequencies))});
  }
}

void RopeTables::fill(Backend& backend) const {
  for (const auto& [spec, table] : tables_) {
    const int64_t pairs = std::ssize(spec.frequencies);
    const auto amplitude = static_cast<float>(spec.amplitude);
    std::vector<float> values(table.count());
    for (int64_t row = 0; row < table.rows; ++row) {
      const std::vector<double>& frequencies = row < positions_ ? spec.frequencies : spec.long_frequencies;
      for (int64_t pair = 0; pair < pairs; ++pair) {
        // In fp32, as the model was trained.
        const float angle = static_cast<float>(row % positions_) * static_cast<float>(frequencies[pair]);
        values[2 * row * pairs + pair] = amplitude * std::cos(angle);
        values[(2 * row + 1) * pairs + pair] = amplitude * std::sin(angle);
      }
    }
    backend.upload(values.data(), table);
  }
}

std::vector<int32_t> RopeTables::long_rope_rows(std::span<const int32_t> positions,
                                                std::span<const int32_t> lengths) const {
  std::vector rows(positions.begin(), positions.end());
  // A config gives all its RoPEs the same limit.
  const auto table = std::ranges::find_if(tables_, [&](const Table& own) { return own.spec.is_long(positions_); });
  if (table == tables_.end()) return rows;
  int64_t length = 0;
  for (int64_t token = std::ssize(rows) - 1; token >= 0; --token) {
    const bool ends_sequence = token + 1 == std::ssize(rows) || positions[token + 1] == 0;
    if (ends_sequence) length = positions[token] + 1;
    if (table->spec.is_long(lengths.empty() ? length : lengths[token])) rows[token] += static_cast<int32_t>(positions_);
  }
  return rows;
}

Rope RopeTables::for_pass(const Pass& pass, const RopeSpec& spec) const {
  const Tensor& table = std::ranges::find(tables_, spec, &Table::spec)->values;
  return {table.rows > positions_ ? pass.long_rope_rows : pass.positions, table, spec.interleaved};
}

bool outdates_cache(const ModelSpec& model, int64_t before, int64_t now) {
  return std::ranges::any_of(model.ropes(),
                             [&](const RopeSpec& rope) { return rope.is_long(before) != rope.is_long(now); });
}

}  // namespace pptrain
