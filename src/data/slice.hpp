#pragma once

#include "record_reader.hpp"

namespace pptrain {

/// Records by their place in a set, from 0.
struct RecordRange {
  int64_t begin = 0;
  int64_t end = INT64_MAX;
};

/// The records that a table's slice takes. A bound in percent or from the end costs one more reading of the files.
RecordRange sliced_records(const std::vector<fs::path>& files, const DataSource& source, PythonPool& pythons);
/// Whether the bounds alone show that two slices of the same files share no record.
bool slices_are_apart(const DataSource& one, const DataSource& other);

}  // namespace pptrain
