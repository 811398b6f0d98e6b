#include "pptrain/formats/safetensors.hpp"

#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

namespace {

const std::vector<float> values{1, -2, 3.5F, 4, 5, 6, 7, 8, 9, 10};

std::string two_matrices() {
  return safetensors_header({{"b", "F32", {2, 3}, 24}, {"a", "F32", {1, 4}, 16}}) +
         std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
}

}  // namespace

TEST_CASE("what is written is read back, by name and shape") {
  const MemoryFile file(two_matrices());
  const SafetensorsReader reader(file.path());
  CHECK(reader.matrix("b", 2, 3, "").read_floats() == std::vector(values.begin(), values.begin() + 6));
  CHECK(reader.matrix("a", 1, 4, "").read_floats() == std::vector(values.begin() + 6, values.end()));
  CHECK(contains(refusal_of([&] { reader.matrix("b", 3, 2, "config.json"); }), "has the shape [2, 3]"));
  CHECK(contains(refusal_of([&] { reader.matrix("c", 1, 1, "config.json"); }), "no tensor c"));
}

TEST_CASE("a tensor whose bytes do not fill its shape is refused") {
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{2, 3}, {-2, -2}, {int64_t{1} << 62 | 1, 4}}) {
    const MemoryFile file(safetensors_header({{"odd", "F32", shape, 16}}) + std::string(16, '\0'));
    CHECK(contains(refusal_of([&] { SafetensorsReader{file.path()}; }), "odd has the wrong size"));
  }
}

TEST_CASE("a file that is cut anywhere is refused by name") {
  const std::string whole = two_matrices();
  for (size_t length = 0; length < whole.size(); ++length) {
    const MemoryFile file(whole.substr(0, length));
    CHECK(contains(refusal_of([&] { SafetensorsReader{file.path()}; }), file.path().string()));
  }
}
