#include "pptrain/runtime/random_weights.hpp"

#include <algorithm>

namespace pptrain {

RandomWeights::RandomWeights(DType type, const TensorTable* table) : type_(type), table_(table) {
  constexpr int64_t pool_size = 1'000'003;  // a prime, so that no two nearby rows are alike
  std::vector<float> values(pool_size);
  for (int64_t i = 0; i < pool_size; ++i) values[i] = 0.03F * RandomKey{}.with(i).uniform();
  pool_.resize(pool_size * size_of(type));
  convert(values.data(), DType::f32, pool_.data(), type, pool_size);
}

bool RandomWeights::is_in_mxfp4(const std::string& name) const {
  const TensorSpec* tensor = table_ ? table_->find(name) : nullptr;
  return tensor && tensor->format == Quantization::mxfp4;
}

bool RandomWeights::has(const std::string& name) const {
  return name.ends_with(".weight") || is_in_mxfp4(name.substr(0, name.rfind('.')));
}

StoredMatrix RandomWeights::matrix(const std::string& name, int64_t rows, int64_t columns) {
  if (name.ends_with(tensor_names::scales_of(""))) {
    constexpr std::byte exponent{127 - 8};  // MXFP4's levels are then about as large as the other weights
    return {[](int64_t, std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{exponent}); }, DType::u8, rows,
            columns};
  }
  const auto read = [this](int64_t offset, std::span<std::byte> bytes) {
    for (size_t start = offset % pool_.size(); !bytes.empty(); start = 0) {
      const size_t count = std::min(bytes.size(), pool_.size() - start);
      std::copy_n(&pool_[start], count, bytes.begin());
      bytes = bytes.subspan(count);
    }
  };
  return {read, is_in_mxfp4(name) ? DType::u8 : type_, rows, columns};
}

}  // namespace pptrain
