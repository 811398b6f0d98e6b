#include "pptrain/runtime/random_weights.hpp"

#include <algorithm>

namespace pptrain {

RandomWeights::RandomWeights(DType type) : type_(type) {
  constexpr int64_t pool_size = 1'000'003;  // a prime, so that no two nearby rows are alike
  std::vector<float> values(pool_size);
  for (int64_t i = 0; i < pool_size; ++i) values[i] = 0.03F * RandomKey{}.with(i).uniform();
  pool_.resize(pool_size * size_of(type));
  convert(values.data(), DType::f32, pool_.data(), type, pool_size);
}

StoredMatrix RandomWeights::matrix(const std::string& /*name*/, int64_t rows, int64_t columns) {
  const auto read = [this](int64_t offset, std::span<std::byte> bytes) {
    for (size_t start = offset % pool_.size(); !bytes.empty(); start = 0) {
      const size_t count = std::min(bytes.size(), pool_.size() - start);
      std::copy_n(&pool_[start], count, bytes.begin());
      bytes = bytes.subspan(count);
    }
  };
  return {read, type_, rows, columns};
}

}  // namespace pptrain
