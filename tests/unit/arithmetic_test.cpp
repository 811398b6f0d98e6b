#include "pptrain/diagnose/conformance.hpp"
#include "pptrain/kernels/cpu.hpp"
#include "pptrain/model/adapter_store.hpp"
#include "pptrain/train/optimizer.hpp"
#include "support.hpp"

using namespace pptrain;
using doctest::Approx;

TEST_CASE("the CPU backend conforms") {
  for (const uint64_t seed : {0, 1}) {
    for (const Comparison& result : check_conformance(*make_cpu_backend(1), DType::f32, Depth::full, seed)) {
      CHECK_MESSAGE(result.error <= result.bound, result.name);
    }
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
