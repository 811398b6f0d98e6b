#include <Eigen/Core>
#include <algorithm>
#include <bit>
#include <cstring>

#include "pptrain/backend/tensor.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

template <class Visitor>
void visit_float_type(DType type, const Visitor& visit) {
  if (type == DType::bf16) return visit(Eigen::bfloat16());
  if (type == DType::f16) return visit(Eigen::half());
  expect(type == DType::f32, "a floating-point type");
  visit(0.0F);
}

template <class Number>
float widened(Number value) {
  return static_cast<float>(value);
}

/// Eigen's own conversion does not vectorize, and every weight of a model passes through here.
float widened(Eigen::bfloat16 value) { return std::bit_cast<float>(uint32_t{value.value} << 16U); }

}  // namespace

void convert(const void* source, DType source_type, void* destination, DType destination_type, int64_t count) {
  if (source_type == destination_type) {
    std::memcpy(destination, source, count * size_of(source_type));
    return;
  }
  visit_float_type(source_type, [&]<class From>(From) {
    visit_float_type(destination_type, [&]<class To>(To) {
      std::transform(static_cast<const From*>(source), static_cast<const From*>(source) + count,
                     static_cast<To*>(destination), [](From value) { return To(widened(value)); });
    });
  });
}

}  // namespace pptrain
