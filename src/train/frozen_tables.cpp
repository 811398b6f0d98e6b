#include "frozen_tables.hpp"

#include "pptrain/architecture/stored_views.hpp"
#include "untrained_tokens.hpp"

namespace pptrain {

FrozenTables::FrozenTables(const World& world, const LoadedModel& model, WeightSource& weights,
                           std::vector<int32_t> end_tokens)
    : world_(world), model_(model), weights_(weights), end_tokens_(std::move(end_tokens)) {
  std::erase_if(end_tokens_, [&](int32_t token) { return token < 0 || token >= model.setup().spec.vocabulary; });
  world.broadcast(end_tokens_);
}

int FrozenTables::reader_of(TokenTable table) const {
  const Layout& layout = model_.layout();
  return layout.rank_of(0, table == TokenTable::head ? layout.ranges.back().stage : 0);
}

StoredMatrix FrozenTables::stored(TokenTable table) const {
  const ModelSpec& spec = model_.setup().spec;
  return weights_.stored(spec.tensors.at(tensor_name_of(table)), spec);
}

std::set<int32_t> FrozenTables::untrained(TokenTable table, std::vector<int32_t> tokens) const {
  world_.broadcast(tokens);
  std::set<int32_t> found;
  if (tokens.empty()) return found;
  std::vector<double> verdicts(tokens.size());
  if (world_.rank() == reader_of(table)) {
    const std::vector<int32_t> own = untrained_among(tokens, stored(table), end_tokens_);
    for (size_t i = 0; i < tokens.size(); ++i) verdicts[i] = static_cast<double>(std::ranges::count(own, tokens[i]));
  }
  world_.sum(verdicts);
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (verdicts[i] > 0) found.insert(tokens[i]);
  }
  return found;
}

std::map<int32_t, std::vector<float>> FrozenTables::rows(TokenTable table, const std::set<int32_t>& wanted) const {
  std::vector tokens(wanted.begin(), wanted.end());
  world_.broadcast(tokens);
  std::optional<StoredMatrix> matrix;
  if (world_.rank() == reader_of(table)) matrix = with_mean_rows(stored(table), mean_token() + 1);
  std::map<int32_t, std::vector<float>> found;
  for (const int32_t token : tokens) {
    std::vector<float> row(model_.setup().spec.hidden);
    if (matrix) convert(matrix->read_rows(token, 1).data(), matrix->type, row.data(), DType::f32, matrix->columns);
    world_.hand_over(row, std::ssize(row), reader_of(table), 0);
    if (world_.is_root()) found[token] = std::move(row);
  }
  return found;
}

}  // namespace pptrain
