#pragma once

#include "pptrain/data/report.hpp"

namespace pptrain {

/// The example as text that is safe on a terminal, or else as ids, with its targets between ⟦ and ⟧.
std::string highlighted(const ExampleView& example, const LazyTokenizer& tokenizer, const SampleStyle& style);

}  // namespace pptrain
