#include "../fuzz/targets.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

namespace {

/// Changes that often leave JSON valid, so that the code behind the parser sees them too.
void mutate(std::mt19937& chance, std::string& input) {
  constexpr std::array values{"null", "-1", "1e99", "true", "[]", "{}", "\"\"", "[[]]", "[0]", "4294967296", "\"[]\""};
  constexpr std::string_view syntax = "0123456789-,:[]{}\"e.";
  const auto anywhere = [&] { return chance() % (input.size() + 1); };
  const size_t at = anywhere();
  const size_t length = between(chance, 1, 8);
  switch (between(chance, 0, 5)) {
    case 0:
      input.replace(at, 1, 1, static_cast<char>(chance()));
      break;
    case 1:
      input.erase(at, length);
      break;
    case 2:
      input.insert(at, input.substr(anywhere(), length));
      break;
    case 3:
      input.replace(at, 1, 1, syntax[chance() % syntax.size()]);
      break;
    default:  // another value, and the old one under a key that nothing reads
      if (const size_t key = input.find("\":", at); key != std::string::npos) {
        input.insert(key + 2, fmt::format(R"({},"_":)", values[chance() % values.size()]));
      }
  }
}

}  // namespace

TEST_CASE("changed input to a parser is refused, or gives a sound result") {
  for (const Target& target : all_targets()) {
    const std::vector<std::string> seeds = target.seeds();
    for (const std::string& seed : seeds) REQUIRE_MESSAGE(target.check(seed), seed);
    std::mt19937 chance(7);
    constexpr int trials = 4000;
    int accepted = 0;
    for (int trial = 0; trial < trials; ++trial) {
      std::string input = seeds[trial % seeds.size()];
      for (int change = between(chance, 1, 2); change > 0; --change) mutate(chance, input);
      INFO(target.name, ", trial ", trial);
      REQUIRE_NOTHROW(accepted += target.check(input) ? 1 : 0);
    }
    CHECK_MESSAGE((accepted > 0 && accepted < trials), target.name);
  }
}
