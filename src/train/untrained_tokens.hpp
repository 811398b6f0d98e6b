#pragma once

#include "pptrain/data/dataset.hpp"
#include "pptrain/formats/model_weights.hpp"

namespace pptrain {

/// Names the tokens of the data whose embeddings were never trained. Reads a few values of each one's row.
void warn_of_untrained_tokens(const Dataset& dataset, WeightSource& weights, const ModelSpec& spec);

}  // namespace pptrain
