#include "pptrain/kernels/cpu.hpp"
#include "pptrain/runtime/conformance.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

TEST_CASE("the CPU backend conforms") {
  for (const uint64_t seed : {0, 1}) {
    for (const Comparison& result : check_conformance(*make_cpu_backend(1), DType::f32, Depth::full, seed)) {
      CHECK_MESSAGE(result.error <= result.bound, result.name);
    }
  }
}

TEST_CASE("the CPU's int8 matmul is exact, for usual codes and for the largest") {
  std::mt19937 chance(3);
  const auto backend = make_cpu_backend(1);
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t rows = between(chance, 1, 20);
    const int64_t columns = int64_t{block_size} * between(chance, 1, 2);
    const int64_t depth = int64_t{block_size} * between(chance, 1, 40);
    // Codes of one sign and a narrow range give sums on both sides of what 16 bits hold.
    const auto codes = [&](int64_t count, int absmax, int offset) {
      const int most = between(chance, absmax / 3, absmax);
      const int least = std::array{-most, most - 2, most}.at(trial % 3);
      const int sign = chance() % 2 == 0 ? 1 : -1;
      std::vector<std::byte> bytes(count * depth);
      for (std::byte& code : bytes) code = static_cast<std::byte>(sign * between(chance, least, most) + offset);
      return bytes;
    };
    std::vector<std::byte> input = codes(rows, 127, 128);
    std::vector<std::byte> weights = codes(columns, 63, 0);
    std::vector<int32_t> wanted(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      for (int64_t k = 0; k < depth; ++k) {
        wanted[i] += (std::to_integer<int>(input[i / columns * depth + k]) - 128) *
                     static_cast<int8_t>(weights[i % columns * depth + k]);
      }
    }
    std::vector<int32_t> result(wanted.size(), -1);
    backend->matmul(Tensor{input.data(), DType::i8, rows, depth, depth},
                    transpose({weights.data(), DType::i8, columns, depth, depth}), 1,
                    {reinterpret_cast<std::byte*>(result.data()), DType::i32, rows, columns, columns}, Write::replace);
    CHECK((result == wanted));
  }
}
