#pragma once

#include "pptrain/data/dataset.hpp"

namespace pptrain {

/// The commits of the Hub's data sets that the run in output_dir began with, if there is one. It changes nothing there.
DataIdentity stored_data_commits(const Config& config);

}  // namespace pptrain
