#pragma once

#include "pptrain/data/dataset.hpp"

namespace pptrain {

struct SampleStyle {
  int64_t count = 0;  ///< of each set
  bool as_text = false;
  bool in_colour = false;
};

/// Each set's forms and unused fields, the objective, the totals, and whatever was cut or left out.
std::string summarize(const Dataset& dataset);
/// For each set its format, its counts, a histogram of its lengths and some of its examples; then the summary.
std::string describe(const Dataset& dataset, const SampleStyle& samples);
/// A line of JSON with input_ids and labels and, given a tokenizer, the text that they stand for.
std::string json_of(const ExampleView& example, const Tokenizer* tokenizer);

}  // namespace pptrain
