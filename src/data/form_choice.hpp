#pragma once

#include "field_rules.hpp"

namespace pptrain {

/// The form that the config names, or else the richest that fits: the one that says most about what to train.
RecordForm richest_form(const FieldSet& record, const DataSource& source);
/// The form that the config names, or else the first that has a field in the record.
RecordForm first_form(const Fields& record, const DataSource& source);
/// The field that holds a chat's turns, or null.
const char* turn_list_in(const FieldSet& record);

}  // namespace pptrain
