#pragma once

#include "pptrain/data/dataset.hpp"

namespace pptrain {

/// How the training data uses each token. Large data is sampled evenly.
class TokenUsage {
 public:
  TokenUsage(const Dataset& dataset, ModelFiles& files, int vocabulary);

  int vocabulary() const { return static_cast<int>(counts_.size()); }
  /// The share of the examples that have it.
  double share_as_input(int32_t token) const { return counts_[token].examples / examples_; }
  double share_as_target(int32_t token) const { return counts_[token].examples_as_target / examples_; }
  /// Whether the tokenizer adds it to its vocabulary, as it does chat tokens.
  bool is_added(int32_t token) const { return counts_[token].is_added; }
  /// The added tokens that end an answer in most of the examples that train them.
  std::vector<int32_t> terminators() const;
  /// Null if the data needed no tokenizer, and the model has none at hand that pptrain reads.
  const Tokenizer* tokenizer() const { return tokenizer_; }

 private:
  struct Counts {
    int32_t examples = 0;
    int32_t examples_as_target = 0;
    int32_t times_as_last_target = 0;
    bool is_added = false;
  };
  void count(const ExampleView& example);

  std::vector<Counts> counts_;
  double examples_ = 0;
  const Tokenizer* tokenizer_ = nullptr;
};

}  // namespace pptrain
