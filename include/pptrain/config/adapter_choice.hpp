#pragma once

#include "pptrain/base/files.hpp"

namespace pptrain {

/// Which stored adapter a command uses, and how.
struct AdapterChoice {
  fs::path folder;
  bool applied = true;
  bool on_other_weights = false;  ///< accept weights that it was not trained on
};

}  // namespace pptrain
