#include "../../src/export/slices.hpp"

#include <cstring>

#include "pptrain/base/numbers.hpp"
#include "support.hpp"

using namespace pptrain;
using namespace pptrain::testing;

TEST_CASE("a matrix of many slices is written in order, in its own type or another") {
  constexpr int64_t rows = 5003;
  constexpr int64_t columns = 1001;
  std::mt19937 chance(1);
  std::vector<float> weights(rows * columns);
  for (float& value : weights) value = static_cast<float>(between(chance, -1000, 1000)) / 7;
  const auto read = [&](int64_t offset, std::span<std::byte> bytes) {
    std::memcpy(bytes.data(), &weights[offset / sizeof(float)], bytes.size());
  };
  for (const DType type : {DType::f32, DType::bf16}) {
    const MemoryFile output("");
    File file(output.path(), File::Mode::append);
    write_as(file, {read, DType::f32, rows, columns}, type);
    std::string wanted(weights.size() * size_of(type), ' ');
    convert(weights.data(), DType::f32, wanted.data(), type, rows * columns);
    CHECK((read_file(output.path()) == wanted));
  }
}

TEST_CASE("a failure in any slice reaches the caller") {
  constexpr int64_t rows = 4;
  const MemoryFile output("");
  File file(output.path(), File::Mode::append);
  for (int64_t failing = 0; failing < rows; ++failing) {
    const auto make = [&](const Slice& slice) {
      if (slice.first == failing) refuse("damaged");
    };
    CHECK(refusal_of([&] { write_in_slices(file, rows, gibibyte, make); }) == "damaged");
  }
}
