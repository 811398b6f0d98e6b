#pragma once

#include "field_rules.hpp"

namespace pptrain {

/// A record with only the fields that its form's reader takes, under the names that it takes them by.
struct StandardRecord {
  RecordForm form;
  Fields fields;
};

/// From a record as any trainer or data set spells it, after `add_mapped_fields`.
StandardRecord standardize(Fields record, const DataSource& source, UnusedFields& unused);

}  // namespace pptrain
