#pragma once

#include "pptrain/core/files.hpp"

namespace pptrain {

/// One [[data]] or [[eval_data]] table. The defaults are in src/config/source_keys.cpp.
struct DataSource {
  fs::path path;
  double eval_fraction{};
};

}  // namespace pptrain
