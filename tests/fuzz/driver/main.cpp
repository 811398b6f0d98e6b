// libFuzzer's entry points. tools/fuzz names the target and its corpus folder in the environment.

#include <algorithm>

#include "../targets.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/files.hpp"
#include "pptrain/base/system.hpp"

using namespace pptrain;

namespace {

testing::Target chosen;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*words*/) {
  const fs::path corpus = environment("PPTRAIN_FUZZ_CORPUS").value();
  const std::vector targets = testing::all_targets();
  const auto found = std::ranges::find(targets, corpus.filename().string(), &testing::Target::name);
  expect(found != targets.end(), "the corpus folder to have a target's name");
  chosen = *found;
  int number = 0;
  for (const std::string& seed : chosen.seeds()) write_file(corpus / fmt::format("seed-{}", ++number), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  chosen.check({bytes, size});
  return 0;
}
