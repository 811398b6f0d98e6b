#include "slice.hpp"

#include <cmath>

#include "data_files.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

int64_t count_records(const std::vector<fs::path>& files, const DataSource& source, PythonPool& pythons) {
  int64_t count = 0;
  for (const fs::path& file : files) {
    const auto reader = open_records(file, source, pythons);
    int64_t last_number = 0;
    for (; const auto record = reader->next(); note_progress()) last_number = record->number;
    count += last_number;
  }
  return count;
}

bool ends_before(const DataSource& first, const DataSource& second) {
  if (!first.slice_end || !second.slice_begin) return false;
  const SliceBound& end = *first.slice_end;
  const SliceBound& begin = *second.slice_begin;
  return end.percent == begin.percent && (end.value < 0) == (begin.value < 0) && end.value <= begin.value;
}

}  // namespace

RecordRange sliced_records(const std::vector<fs::path>& files, const DataSource& source, PythonPool& pythons) {
  std::optional<int64_t> count;
  const auto place_of = [&](const SliceBound& bound) {
    if (bound.value >= 0 && !bound.percent) return bound.value;
    if (!total_size(files) && fs::exists(files.front())) {
      refuse(
          "{} can be read only once, so its records cannot be counted. Give data.split's slice in records from the "
          "start",
          source.path.string());
    }
    if (!count) count = count_records(files, source, pythons);
    // Halves go to the even number, as in `datasets`.
    const int64_t place = bound.percent ? std::lrint(static_cast<double>(bound.value * *count) / 100) : bound.value;
    return place < 0 ? std::max<int64_t>(0, *count + place) : place;
  };
  return {source.slice_begin ? place_of(*source.slice_begin) : 0,
          source.slice_end ? place_of(*source.slice_end) : INT64_MAX};
}

bool slices_are_apart(const DataSource& one, const DataSource& other) {
  return ends_before(one, other) || ends_before(other, one);
}

}  // namespace pptrain
