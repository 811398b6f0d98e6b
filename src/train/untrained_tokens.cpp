#include "untrained_tokens.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/text/unicode.hpp"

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
constexpr size_t most_named_tokens = 8;

/// A row that got no gradient of its own has decayed to almost zero, or still equals other such rows.
class RowInspector {
 public:
  explicit RowInspector(StoredMatrix table) : table_(std::move(table)) {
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
        if (other != token && dot > same_direction * own.norm * twin.norm) return true;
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
  std::map<int64_t, Row> rows_;
  double usual_norm_ = 0;
};

/// The tokens that structure the data, such as chat tokens. An untrained token that is rare in the text does no harm.
std::vector<int32_t> structural_tokens(const TokenUsage& usage, double (TokenUsage::*share)(int32_t) const) {
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < usage.vocabulary(); ++token) {
    if ((usage.*share)(token) > (usage.is_added(token) ? 0.01 : 0.9)) tokens.push_back(token);
  }
  return tokens;
}

/// On the rank that loads the table, so that no other needs its shard.
std::vector<int32_t> untrained_among(std::vector<int32_t> tokens, const std::string& table, int stage,
                                     const World& world, const LoadedModel& model, WeightSource& weights) {
  world.broadcast(tokens);
  std::vector<double> untrained(tokens.size());
  if (!tokens.empty() && world.rank() == model.layout().rank_of(0, stage)) {
    const ModelSpec& spec = model.setup().spec;
    RowInspector rows(weights.stored(spec.tensors.at(table), spec));
    for (size_t i = 0; i < tokens.size(); ++i) untrained[i] = rows.is_untrained(tokens[i]) ? 1 : 0;
  }
  world.sum(untrained);
  std::vector<int32_t> found;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (untrained[i] > 0) found.push_back(tokens[i]);
  }
  return found;
}

std::string names_of(const std::set<int32_t>& tokens, const Tokenizer* tokenizer) {
  std::vector<std::string> names;
  names.reserve(tokens.size());
  for (const int32_t id : tokens) {
    names.push_back(tokenizer ? fmt::format("{} ({})", printable(tokenizer->decode({&id, 1})), id)
                              : fmt::format("id {}", id));
  }
  return list_some(names, most_named_tokens, ", ");
}

}  // namespace

void check_tokens_are_trained(const World& world, const LoadedModel& model, WeightSource& weights,
                              const std::optional<TokenUsage>& usage, bool tolerated) {
  std::set<int32_t> untrained;
  for (const auto& [table, stage, share] :
       {std::tuple{tensor_names::embedding, 0, &TokenUsage::share_as_input},
        std::tuple{tensor_names::head, model.layout().ranges.back().stage, &TokenUsage::share_as_target}}) {
    std::ranges::copy(untrained_among(usage ? structural_tokens(*usage, share) : std::vector<int32_t>(), table, stage,
                                      world, model, weights),
                      std::inserter(untrained, untrained.end()));
  }
  if (!usage || untrained.empty()) return;
  const std::string fault = fmt::format(
      "the data depends on tokens that this model has never trained: {}. LoRA leaves the embedding and the head as "
      "they are, so the model could not learn to use them, nor to stop at one",
      names_of(untrained, usage->tokenizer()));
  if (tolerated) return log("pptrain: warning: {}", fault);
  refuse(
      "{}. Use the model's instruct version, or a data.chat_template without these tokens that ends each answer with "
      "eos_token. lora.train_tokens = \"none\" trains anyway",
      fault);
}

}  // namespace pptrain
