#pragma once

#include <string>

#include "pptrain/base/error.hpp"

namespace pptrain::testing {

/// The message with which `work` is refused, or nothing.
template <class Work>
std::string refusal_of(const Work& work) {
  try {
    work();
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
  return {};
}

template <class Work>
bool is_accepted(const Work& work) {
  return refusal_of(work).empty();
}

}  // namespace pptrain::testing
