#pragma once

#include <cstdint>
#include <span>

namespace pptrain {

/// A sequence whose next token is wanted.
struct Continuation {
  std::span<const int32_t> tokens;
  int32_t place = 0;       ///< in the layers' caches
  bool is_cached = false;  ///< all but its last token
  uint32_t draw_key = 0;

  int64_t rows() const { return is_cached ? 1 : std::ssize(tokens); }
};

}  // namespace pptrain
