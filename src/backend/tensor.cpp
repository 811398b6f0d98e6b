#include "pptrain/backend/tensor.hpp"

#include <array>

#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

struct TypeFacts {
  std::string_view name;
  int64_t size;
};
constexpr std::array<TypeFacts, 7> type_facts{
    {{"fp32", 4}, {"bf16", 2}, {"fp16", 2}, {"fp64", 8}, {"int32", 4}, {"uint8", 1}, {"int8", 1}}};

// Views built against a counting arena have no address.
std::byte* advance(std::byte* data, int64_t bytes) { return data ? data + bytes : nullptr; }

}  // namespace

int64_t size_of(DType type) { return type_facts.at(static_cast<size_t>(type)).size; }
std::string_view name_of(DType type) { return type_facts.at(static_cast<size_t>(type)).name; }

Tensor Tensor::row_range(int64_t first, int64_t count) const {
  expect(first >= 0 && count >= 0 && first + count <= rows, "rows within the tensor");
  return {advance(data, first * stride * size_of(type)), type, count, columns, stride};
}

Tensor Tensor::column_range(int64_t first, int64_t count) const {
  expect(first >= 0 && count >= 0 && first + count <= columns, "columns within the tensor");
  return {advance(data, first * size_of(type)), type, rows, count, stride};
}

Tensor Tensor::reshaped(int64_t new_rows, int64_t new_columns, DType new_type) const {
  const Tensor result{data, new_type, new_rows, new_columns, new_columns};
  expect(dense() && result.bytes() <= bytes(), "a shape that fits its memory");
  return result;
}

}  // namespace pptrain
