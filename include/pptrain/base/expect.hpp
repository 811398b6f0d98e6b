#pragma once

#include <stdexcept>
#include <string>

namespace pptrain {

/// Guards a promise between parts of the program, never a user's input.
inline void expect(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(std::string("internal error, please report it: expected ") + promise);
}

}  // namespace pptrain
