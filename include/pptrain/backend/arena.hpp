#pragma once

#include <array>
#include <span>

#include "pptrain/backend/tensor.hpp"

namespace pptrain {

enum class Purpose : uint8_t { weights, adapter, activations, scratch };
using BytesByPurpose = std::array<int64_t, 4>;

/// Hands out tensors from one block of device memory and never takes them back.
/// Without a block it only counts, which is how a job is sized before it is allocated.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::span<std::byte> block) : block_(block) {}

  Tensor take(Purpose purpose, DType type, int64_t rows, int64_t columns);
  /// An arena of its own within this one.
  Arena take_region(Purpose purpose, int64_t bytes);

  int64_t used() const { return used_; }
  const BytesByPurpose& by_purpose() const { return by_purpose_; }

 private:
  std::span<std::byte> block_;
  int64_t used_ = 0;
  BytesByPurpose by_purpose_{};
};

}  // namespace pptrain
