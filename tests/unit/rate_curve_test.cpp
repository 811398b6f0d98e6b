#include <utility>

#include "pptrain/train/optimizer.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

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

TEST_CASE("a run that is made longer, again and again, never jumps in its rate and goes on learning") {
  std::mt19937 chance(1);
  for (int trial = 0; trial < 300; ++trial) {
    OptimizerSettings settings{};
    settings.learning_rate = 1;
    settings.schedule = static_cast<RateSchedule>(between(chance, 0, 2));
    RateCurve curve = new_curve(settings, between(chance, 40, 239));
    int64_t done = 0;
    for (int round = 0; round < 2; ++round) {
      done = trial % 2 == 0 ? curve.steps : between(chance, done + 1, curve.steps);
      double rate = learning_rate_at(settings, curve, done);
      curve = lengthened(settings, curve, done, curve.steps * 2);
      double highest = 0;
      for (int64_t step = done + 1; step <= curve.steps; ++step) {
        const double before = std::exchange(rate, learning_rate_at(settings, curve, step));
        REQUIRE((rate > 0 && rate <= 1));
        if (step > curve.warmup_steps) REQUIRE(std::abs(rate - before) < 0.05);
        highest = std::max(highest, rate);
      }
      REQUIRE(highest >= 0.49);
    }
  }
}

TEST_CASE("a run that one of the first versions lengthened keeps its blend") {
  const Config config = config_from_overrides({"optimizer.learning_rate=1", "optimizer.schedule=linear"});
  // A quarter into the new steps, the blend is halfway from 0.2 to 1, and the schedule has 8 of 20 steps left.
  CHECK(learning_rate_at(config.optimizer, {20, 0, 10, 0.2}, 13) == doctest::Approx(0.6 * 8 / 20));
}
