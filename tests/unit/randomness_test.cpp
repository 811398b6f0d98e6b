#include "pptrain/model/lora.hpp"
#include "support.hpp"

using namespace pptrain;
using doctest::Approx;

TEST_CASE("dropout drops its share, keeps the mean, and two tensors' masks are independent") {
  const DropoutMask one{RandomKey{}.with("q_proj"), 0.25F};
  const DropoutMask other{RandomKey{}.with("k_proj"), 0.25F};
  constexpr int count = 400'000;
  double sum = 0;
  double both_dropped = 0;
  for (int i = 0; i < count; ++i) {
    const auto factor = [&](const DropoutMask& mask) {
      return mask.keeps(mask.draw(i / 400, i % 400 / 4), i % 4) ? 1 / 0.75 : 0;
    };
    sum += factor(one);
    both_dropped += factor(one) + factor(other) == 0 ? 1 : 0;
  }
  CHECK(sum / count == Approx(1).epsilon(0.003));
  CHECK(both_dropped / count == Approx(0.0625).scale(0).epsilon(0.03));
}

TEST_CASE("a new adapter starts as PEFT's does") {
  const std::vector<float> a = initial_values({{"a", 64, 400}, 0, LoraPart::a}, 0);
  double squares = 0;
  for (const float value : a) squares += value * value;
  CHECK(std::ranges::max(a) <= 0.05F);
  CHECK(squares / static_cast<double>(a.size()) == Approx(0.05 * 0.05 / 3).scale(0).epsilon(0.03));
  CHECK(a != initial_values({{"a", 64, 400}, 0, LoraPart::a}, 1));
  CHECK(initial_values({{"b", 4, 4}, 0, LoraPart::b}, 0) == std::vector<float>(16));
}
