#pragma once

#include "pptrain/config/config.hpp"
#include "written.hpp"

namespace pptrain {

struct SweepTable {
  std::string name;
  WrittenValues changes;  ///< under their usual names
};

/// Takes the [[sweep]] tables out of `values`.
std::vector<SweepTable> take_sweep_tables(WrittenValues& values);
/// Refuses settings that the runs of a sweep cannot share.
void check_shared_settings(const Config& config);

}  // namespace pptrain
