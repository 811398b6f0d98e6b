#pragma once

#include "example.hpp"
#include "fields.hpp"

namespace pptrain {

/// A record of input_ids, with or without labels and attention_mask.
Example read_token_record(const Fields& record, int vocabulary);

}  // namespace pptrain
