#pragma once

#include <stdexcept>
#include <string>

namespace pptrain {

[[noreturn]] inline void broken_promise(const char* promise) {
  throw std::logic_error(std::string("internal error, please report it: expected ") + promise);
}

/// Guards a promise between parts of the program, never a user's input.
inline void expect(bool holds, const char* promise) {
  if (!holds) broken_promise(promise);
}

}  // namespace pptrain
