#pragma once

#include <string>

namespace pptrain {

/// Of pptrain and what it runs on, in one line.
std::string versions();

}  // namespace pptrain
