#pragma once

// The adapter's files are on rank 0, and its tensors on the stages. All ranks make each of these calls.

#include "pptrain/architecture/adapter_files.hpp"
#include "pptrain/config/config.hpp"
#include "pptrain/formats/checkpoint.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {

struct AdapterExchange {
  const World& world;
  Stage& stage;
  Backend& backend;
  const Layout& layout;
  std::vector<AdapterTensor> tensors;
  /// Of a tied model: the last stage's copy of the embedding's trained rows. It gets whatever those get.
  std::optional<AdapterTensor> tied_copy{};
  size_t index = 0;  ///< among the stage's adapters

  /// `values_of` runs on rank 0.
  void scatter(StatePart part, const std::function<std::vector<float>(const AdapterTensor&)>& values_of) const;
  /// `take` runs on rank 0, with the first replica's values.
  void gather(StatePart part, const std::function<void(std::vector<float>)>& take) const;
  /// Writes the initial values of a new adapter.
  void initialize(uint64_t seed) const;
  /// Gives both copies of tied rows the sum of their gradients. Returns this rank's share of what that adds to the
  /// gradient's squares, if the rows count once.
  double sum_tied_gradients() const;
};

/// The adapter that a run starts from: lora.init_from, or a new one.
class StartingAdapter {
 public:
  StartingAdapter(const World& world, const Config& config, const ModelSpec& model);

  const AdapterSpec& spec() const { return spec_; }
  /// These are trained besides those of lora.init_from, in place of any that an earlier call named.
  void train_tokens(const std::set<int32_t>& tokens);
  /// The end of that table's list, which lora.init_from lacks.
  std::span<const int32_t> new_tokens(TokenTable table) const;
  /// On rank 0, before `write_to`: a row for each of the new tokens.
  void start_rows_at(TokenTable table, std::vector<float> values) { new_rows_[table] = std::move(values); }
  /// For rank 0 alone.
  Identity identity() const;
  void write_to(const AdapterExchange& exchange) const;

 private:
  std::vector<float> values_of(const AdapterTensor& tensor) const;

  const Config& config_;
  ModelSpec model_;
  std::optional<AdapterReader> stored_;
  AdapterSpec spec_;
  TokenLists inherited_tokens_;
  std::map<TokenTable, std::vector<float>> new_rows_;
};

}  // namespace pptrain
