#include "pptrain/backend/arena.hpp"

#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"

namespace pptrain {

Tensor Arena::take(Purpose purpose, DType type, int64_t rows, int64_t columns) {
  constexpr int64_t alignment = 256;  // what cuBLASLt's fastest kernels want
  Tensor tensor{nullptr, type, rows, columns, columns};
  const int64_t bytes = round_up(tensor.bytes(), alignment);
  if (!block_.empty()) {
    expect(used_ + bytes <= std::ssize(block_), "the arena to hold what was counted");
    tensor.data = block_.data() + used_;
  }
  used_ += bytes;
  by_purpose_.at(static_cast<size_t>(purpose)) += bytes;
  return tensor;
}

Arena Arena::take_region(Purpose purpose, int64_t bytes) {
  const Tensor region = take(purpose, DType::u8, 1, bytes);
  return block_.empty() ? Arena() : Arena(std::span(region.data, bytes));
}

}  // namespace pptrain
