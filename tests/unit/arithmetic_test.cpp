#include "pptrain/diagnose/conformance.hpp"
#include "pptrain/kernels/cpu.hpp"
#include "pptrain/model/adapter_store.hpp"
#include "pptrain/train/optimizer.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;
using doctest::Approx;

TEST_CASE("the CPU backend conforms") {
  for (const uint64_t seed : {0, 1}) {
    for (const Comparison& result : check_conformance(*make_cpu_backend(1), DType::f32, Depth::full, seed)) {
      CHECK_MESSAGE(result.error <= result.bound, result.name);
    }
  }
}

TEST_CASE("the CPU's 8-bit product is exact, for usual codes and for the largest") {
  std::mt19937 chance(3);
  const auto backend = make_cpu_backend(1);
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t rows = between(chance, 1, 20);
    const int64_t columns = int64_t{block_size} * between(chance, 1, 2);
    const int64_t depth = int64_t{block_size} * between(chance, 1, 40);
    // Codes of one sign and a narrow range give sums on both sides of what 16 bits hold.
    const auto codes = [&](int64_t count, int largest, int offset) {
      const int most = between(chance, largest / 3, largest);
      const int least = std::array{-most, most - 2, most}.at(trial % 3);
      const int sign = chance() % 2 == 0 ? 1 : -1;
      std::vector<std::byte> bytes(count * depth);
      for (std::byte& code : bytes) code = static_cast<std::byte>(sign * between(chance, least, most) + offset);
      return bytes;
    };
    std::vector<std::byte> operand = codes(rows, 127, 128);
    std::vector<std::byte> weights = codes(columns, 63, 0);
    std::vector<int32_t> wanted(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      for (int64_t k = 0; k < depth; ++k) {
        wanted[i] += (std::to_integer<int>(operand[i / columns * depth + k]) - 128) *
                     static_cast<int8_t>(weights[i % columns * depth + k]);
      }
    }
    std::vector<int32_t> sums(wanted.size(), -1);
    backend->multiply(Tensor{operand.data(), DType::i8, rows, depth, depth},
                      transpose({weights.data(), DType::i8, columns, depth, depth}), 1,
                      {reinterpret_cast<std::byte*>(sums.data()), DType::i32, rows, columns, columns}, Write::replace);
    CHECK((sums == wanted));
  }
}

TEST_CASE("dropout drops its share, keeps the mean, and two tensors' masks are independent") {
  const DropoutMask one{RandomKey{}.with("q_proj"), 0.25F};
  const DropoutMask other{RandomKey{}.with("k_proj"), 0.25F};
  constexpr int count = 400'000;
  double sum = 0;
  double both_dropped = 0;
  for (int i = 0; i < count; ++i) {
    const auto factor = [&](const DropoutMask& mask) { return mask.factor(mask.draw(i / 400, i % 400 / 4), i % 4); };
    sum += factor(one);
    both_dropped += factor(one) + factor(other) == 0 ? 1 : 0;
  }
  CHECK(sum / count == Approx(1).epsilon(0.003));
  CHECK(both_dropped / count == Approx(0.0625).scale(0).epsilon(0.03));
}

TEST_CASE("a new adapter starts as PEFT's does") {
  const std::vector<float> a = initial_values({{"a", 64, 400}, 0, 0, LoraFactor::a}, 0);
  double squares = 0;
  for (const float value : a) squares += value * value;
  CHECK(std::ranges::max(a) <= 0.05F);
  CHECK(squares / static_cast<double>(a.size()) == Approx(0.05 * 0.05 / 3).scale(0).epsilon(0.03));
  CHECK(a != initial_values({{"a", 64, 400}, 0, 0, LoraFactor::a}, 1));
  CHECK(initial_values({{"b", 4, 4}, 0, 0, LoraFactor::b}, 0) == std::vector<float>(16));
}

TEST_CASE("the learning rate warms up, then follows its schedule") {
  const auto rates = [](const std::string& schedule) {
    const Config config = config_from_overrides(
        {"optimizer.learning_rate=1", "optimizer.warmup_steps=2", "optimizer.schedule=" + schedule});
    std::vector<double> hundredths;
    for (int step = 1; step <= 6; ++step)
      hundredths.push_back(std::round(100 * learning_rate_at(config.optimizer, new_curve(config.optimizer, 6), step)));
    return hundredths;
  };
  CHECK(rates("constant") == std::vector<double>{50, 100, 100, 100, 100, 100});
  CHECK(rates("linear") == std::vector<double>{50, 100, 100, 75, 50, 25});
  CHECK(rates("cosine") == std::vector<double>{50, 100, 100, 85, 50, 15});
}
