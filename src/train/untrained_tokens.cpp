#include "untrained_tokens.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/model/embedding.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

// Enough of a row to tell its size, and to tell it from another.
constexpr int64_t sampled_columns = 64;
constexpr int64_t rows_for_usual_size = 101;
constexpr double negligible_share = 0.01;
constexpr size_t most_named_tokens = 8;

using RowStart = std::array<float, sampled_columns>;

RowStart start_of_row(const StoredMatrix& table, int64_t row) {
  const int64_t columns = std::min(sampled_columns, table.columns);
  std::vector<std::byte> bytes(columns * size_of(table.type));
  table.read(row * table.row_bytes(), bytes);
  RowStart values{};
  convert(bytes.data(), table.type, values.data(), DType::f32, columns);
  return values;
}

double distance_between(const RowStart& one, const RowStart& other = {}) {
  double squares = 0;
  for (size_t i = 0; i < one.size(); ++i) squares += std::pow(one[i] - other[i], 2);
  return std::isnan(squares) ? HUGE_VAL : std::sqrt(squares);
}

double usual_row_size(const StoredMatrix& table) {
  std::array<double, rows_for_usual_size> sizes{};
  for (int64_t i = 0; i < rows_for_usual_size; ++i) {
    sizes[i] = distance_between(start_of_row(table, i * table.rows / rows_for_usual_size));
  }
  std::ranges::sort(sizes);
  return sizes[rows_for_usual_size / 2];
}

/// A row that got no gradient has decayed to almost zero, or still equals those that were added along with it.
std::vector<int32_t> untrained_among(const std::vector<bool>& used, const StoredMatrix& table) {
  const double usual = usual_row_size(table);
  std::vector<int32_t> untrained;
  for (int32_t id = 0; id < std::ssize(used); ++id) {
    if (!used[id]) continue;
    const RowStart row = start_of_row(table, id);
    const double size = distance_between(row);
    const auto copies = [&](int64_t other) {
      return other >= 0 && other < table.rows &&
             distance_between(row, start_of_row(table, other)) < negligible_share * size;
    };
    if (size < negligible_share * usual || copies(id - 1) || copies(id + 1)) untrained.push_back(id);
    note_progress();
  }
  return untrained;
}

std::string name_of_token(int32_t id, const LazyTokenizer& tokenizer) {
  try {
    return fmt::format("{} ({})", printable(tokenizer.get()->decode({&id, 1})), id);
  } catch (const Refusal&) {  // records of ids need no tokenizer
    return fmt::format("id {}", id);
  }
}

}  // namespace

void warn_of_untrained_tokens(const Dataset& dataset, WeightSource& weights, const ModelSpec& spec) {
  const StoredMatrix table =
      weights.matrix(stored_name(tensor_names::embedding, weights, spec), spec.vocabulary, spec.hidden);
  const std::vector<int32_t> untrained = untrained_among(dataset.used_tokens, table);
  if (untrained.empty()) return;
  std::vector<std::string> names;
  // Chat tokens matter most, and are at the end of most vocabularies.
  for (const int32_t id : std::span(untrained).last(std::min(untrained.size(), most_named_tokens))) {
    names.push_back(name_of_token(id, dataset.tokenizer));
  }
  log("pptrain: warning: the data has tokens whose embeddings were never trained: {}{}. LoRA leaves embeddings as they "
      "are, so the model can hardly learn these. Use its instruct version, or a data.chat_template without them",
      fmt::join(names, ", "),
      names.size() < untrained.size() ? fmt::format(" and {} more", untrained.size() - names.size()) : "");
}

}  // namespace pptrain
