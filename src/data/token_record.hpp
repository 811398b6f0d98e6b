#pragma once

#include "example.hpp"
#include "field_rules.hpp"

namespace pptrain {

/// Takes input_ids, labels and attention_mask, with the record's other masks worked into the labels.
Fields take_token_fields(FieldSet& record);
/// A record of input_ids, with or without labels and attention_mask.
Example read_token_record(const Fields& record, int vocabulary);

}  // namespace pptrain
