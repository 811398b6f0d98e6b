#include "untrained_tokens.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "pptrain/base/activity.hpp"

namespace pptrain {
namespace {

// Enough of a row to tell its norm, and to tell it from another.
constexpr int64_t sampled_columns = 256;
// Unused tokens lie at the two ends of a vocabulary, and beside each other.
constexpr int64_t rows_at_each_end = 384;
constexpr int64_t rows_to_each_side = 4;
constexpr double negligible_norm = 0.01;  // of the usual one
// SmolLM2-135M's chat tokens reach 0.9998 before they are trained, and 0.993 after.
constexpr double same_direction = 0.999;

/// A row that got no gradient of its own has decayed to almost zero, or still equals other such rows.
class RowInspector {
 public:
  RowInspector(StoredMatrix table, std::span<const int32_t> end_tokens)
      : table_(std::move(table)), end_tokens_(end_tokens) {
    constexpr int64_t samples = 101;
    std::array<double, samples> norms{};
    for (int64_t i = 0; i < samples; ++i) norms[i] = row(i * table_.rows / samples).norm;
    std::ranges::sort(norms);
    usual_norm_ = norms[samples / 2];
  }

  bool is_untrained(int64_t token) {
    const Row& own = row(token);
    const auto has_twin = [&](int64_t first, int64_t end) {
      for (int64_t other = std::max<int64_t>(first, 0); other < std::min(end, table_.rows); ++other) {
        const Row& twin = row(other);
        const double dot = std::inner_product(own.values.begin(), own.values.end(), twin.values.begin(), 0.0);
        if (other != token && dot > same_direction * own.norm * twin.norm && !(is_end(token) && is_end(other)))
          return true;
      }
      return false;
    };
    return own.norm < negligible_norm * usual_norm_ ||
           has_twin(token - rows_to_each_side, token + rows_to_each_side + 1) || has_twin(0, rows_at_each_end) ||
           has_twin(table_.rows - rows_at_each_end, table_.rows);
  }

 private:
  struct Row {
    std::vector<float> values;
    double norm = 0;
  };

  bool is_end(int64_t token) const { return std::ranges::count(end_tokens_, token) > 0; }

  const Row& row(int64_t token) {
    Row& row = rows_[token];
    if (!row.values.empty()) return row;
    row.values.resize(std::min(sampled_columns, table_.columns));
    std::vector<std::byte> bytes(row.values.size() * size_of(table_.type));
    table_.read(token * table_.row_bytes(), bytes);
    convert(bytes.data(), table_.type, row.values.data(), DType::f32, std::ssize(row.values));
    const double squares = std::inner_product(row.values.begin(), row.values.end(), row.values.begin(), 0.0);
    row.norm = std::isnan(squares) ? HUGE_VAL : std::sqrt(squares);
    note_progress();
    return row;
  }

  StoredMatrix table_;
  std::span<const int32_t> end_tokens_;
  std::map<int64_t, Row> rows_;
  double usual_norm_ = 0;
};

}  // namespace

std::vector<int32_t> untrained_among(std::span<const int32_t> tokens, const StoredMatrix& table,
                                     std::span<const int32_t> end_tokens) {
  RowInspector rows(table, end_tokens);
  std::vector<int32_t> found;
  std::ranges::copy_if(tokens, std::back_inserter(found), [&](int32_t token) { return rows.is_untrained(token); });
  return found;
}

}  // namespace pptrain
