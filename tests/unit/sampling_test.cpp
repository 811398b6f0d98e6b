#include <doctest/doctest.h>

#include <cmath>

#include "pptrain/generate/sample.hpp"

using namespace pptrain;

TEST_CASE("a draw takes the likeliest tokens that reach top-p, in proportion") {
  const std::array logits{std::log(0.1F), std::log(0.5F), std::log(0.1F), std::log(0.3F)};
  const auto shares = [&](double temperature, double top_p) {
    constexpr int draws = 20000;
    std::array<double, 4> found{};
    for (int i = 0; i < draws; ++i)
      found.at(choose_token(logits, temperature, top_p, random_key(0, "test").with(i))) += 1.0 / draws;
    return found;
  };
  CHECK(shares(0, 1)[1] == doctest::Approx(1));
  CHECK(std::abs(shares(1, 1)[0] - 0.1) < 0.01);
  CHECK(std::abs(shares(0.5, 1)[1] - 0.25 / 0.36) < 0.01);
  const auto nucleus = shares(1, 0.7);
  CHECK(nucleus[0] + nucleus[2] == 0);
  CHECK(std::abs(nucleus[1] - 0.5 / 0.8) < 0.01);
}
