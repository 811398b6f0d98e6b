#include <doctest/doctest.h>

#include <utility>

#include "pptrain/train/optimizer.hpp"

namespace pptrain {

TEST_CASE("a run that is made longer, again and again, never jumps in its rate and goes on learning") {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const auto draw = [&](std::string_view use, int64_t count) {
      return static_cast<int64_t>(random_key(seed, use).bits % count);
    };
    OptimizerSettings settings{};
    settings.learning_rate = 1;
    settings.schedule = static_cast<RateSchedule>(draw("schedule", 3));
    RateCurve curve = new_curve(settings, 40 + draw("steps", 200));
    int64_t done = 0;
    for (const char* round : {"first", "second"}) {
      done = seed % 2 == 0 ? curve.steps : done + 1 + draw(round, curve.steps - done);
      double rate = learning_rate_at(settings, curve, done);
      curve = lengthened(settings, curve, done, curve.steps * 2);
      double highest = 0;
      for (int64_t step = done + 1; step <= curve.steps; ++step) {
        const double before = std::exchange(rate, learning_rate_at(settings, curve, step));
        REQUIRE((rate > 0 && rate <= 1));
        if (step > curve.warmup_steps) REQUIRE(std::abs(rate - before) < 0.05);
        highest = std::max(highest, rate);
      }
      REQUIRE(highest > 0.15);
    }
  }
}

}  // namespace pptrain
