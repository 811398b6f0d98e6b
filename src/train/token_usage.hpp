#pragma once

#include "pptrain/architecture/adapter.hpp"
#include "pptrain/data/dataset.hpp"

namespace pptrain {

/// How the training data uses each token. Large data is sampled evenly.
class TokenUsage {
 public:
  TokenUsage(const Dataset& dataset, ModelFiles& files, int vocabulary);

  int vocabulary() const { return static_cast<int>(counts_.size()); }
  /// The tokens that structure the data, such as chat tokens, where the table has to read or to write them.
  std::vector<int32_t> structural_tokens(TokenTable table) const;
  /// The added tokens that end an answer in most of the examples that train them.
  std::vector<int32_t> terminators() const;
  /// Null if the data needed no tokenizer, and the model has none at hand that pptrain reads.
  const Tokenizer* tokenizer() const { return tokenizer_; }

 private:
  struct Counts {
    int32_t examples = 0;
    int32_t examples_as_target = 0;
    int32_t times_as_last_target = 0;
    bool is_added = false;  ///< to the tokenizer's vocabulary, as chat tokens are
  };
  void count(const ExampleView& example);

  std::vector<Counts> counts_;
  double examples_ = 0;
  const Tokenizer* tokenizer_ = nullptr;
};

}  // namespace pptrain
