// What attention promises beyond the conformance suite's numbers.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "attention.hpp"
#include "counters.hpp"
#include "device.hpp"
#include "pptrain/base/random.hpp"

using namespace pptrain;
using gpusim::testing::Device;

namespace {

constexpr int64_t token_count = 384;

/// Tensors for attention over sequences of the given lengths. Every card has fp16.
struct Problem {
  Problem(HeadShape heads, const std::vector<int>& lengths, float cap = 0)
      : attention{heads,
                  0.25F,
                  make(DType::i32, 1, token_count),
                  random(heads.qkv_width()),
                  make(DType::f16, token_count, heads.query_width()),
                  make(DType::f32, heads.query_heads, token_count),
                  no_window,
                  cap},
        gradients{random(heads.query_width()), make(DType::f16, token_count, heads.qkv_width()),
                  make(DType::f32, heads.query_heads, token_count)} {
    std::vector<int32_t> positions;
    for (const int length : lengths) {
      for (int position = 0; position < length; ++position) positions.push_back(position);
    }
    REQUIRE(positions.size() == token_count);
    backend.upload(positions.data(), attention.positions);
  }

  Tensor make(DType type, int64_t rows, int64_t columns) {
    return {memory.emplace_back(backend.allocate(rows * columns * size_of(type))).get(), type, rows, columns, columns};
  }
  Tensor random(int64_t columns) {
    const Tensor tensor = make(DType::f16, token_count, columns);
    std::vector<float> values(tensor.count());
    for (size_t i = 0; i < values.size(); ++i) values[i] = RandomKey{memory.size()}.with(i).uniform();
    upload_as(backend, values.data(), DType::f32, tensor);
    return tensor;
  }
  /// The output and the gradient.
  std::pair<std::vector<float>, std::vector<float>> run() {
    backend.attend(attention);
    backend.attend_backward(attention, gradients);
    return {download_floats(backend, attention.output), download_floats(backend, gradients.qkv)};
  }

  Device device{1};
  Backend& backend = *device.backend;
  std::vector<DeviceMemory> memory;
  Attention attention;
  AttentionGradients gradients;
};

int64_t launches_of(Problem& problem) {
  const int64_t before = gpusim::counters().launches;
  problem.run();
  return gpusim::counters().launches - before;
}

}  // namespace

TEST_CASE("attention starts with the tiles that have the most work") {
  Problem problem({1, 1, 16}, {10, 240, 134});
  const cuda::TileOrder order{problem.make(DType::i32, 1, 3), problem.make(DType::i32, 1, 3),
                              problem.make(DType::i32, 1, token_count)};
  cuda::order_tiles({problem.device.stream(), 1, false}, problem.attention, order);
  const auto read = [&](const Tensor& tensor) {
    std::vector<int32_t> values(tensor.count());
    problem.backend.download(tensor, values.data());
    return values;
  };
  CHECK(read(order.query_tiles) == std::vector{1, 2, 0});
  CHECK(read(order.key_tiles) == std::vector{1, 0, 2});
  CHECK(read(order.last_queries.column_range(9, 2)) == std::vector{9, 249});
}

TEST_CASE("attention splits heads by its sizes alone, and repeats to the bit in any order of blocks") {
  Problem unsplit({1, 1, 16}, {384});
  Problem one_sequence({3, 1, 16}, {384});
  Problem single_tokens({3, 1, 16}, std::vector(token_count, 1));
  CHECK(launches_of(single_tokens) == launches_of(unsplit) + 1);
  CHECK((one_sequence.run() == one_sequence.run()));
}

TEST_CASE("a NaN in a key reaches the outputs and gradients that depend on it") {
  for (const float cap : {0.0F, 30.0F}) {
    CAPTURE(cap);
    Problem problem({1, 1, 16}, {100, 100, 100, 84}, cap);
    const float nan = NAN;
    upload_as(problem.backend, &nan, DType::f32, problem.attention.qkv.row_range(150, 1).column_range(16, 1));
    const auto [output, gradient] = problem.run();
    for (size_t token = 100; token < 200; ++token) {
      CHECK(std::isnan(output[16 * token]) == (token >= 150));
      if (token >= 150) CHECK(std::isnan(gradient[48 * token + 1]));
      CHECK((std::isnan(gradient[48 * token + 16]) && std::isnan(gradient[48 * token + 32])));
    }
  }
}

TEST_CASE("attention's tiles for roomy cards give what the others give") {
  if (cuda::ptx::is_turing()) return;  // they are for bf16
  Problem problem({2, 1, 96}, {70, 200, 114});
  for (Tensor* tensor :
       {&problem.attention.qkv, &problem.attention.output, &problem.gradients.output, &problem.gradients.qkv}) {
    const std::vector<float> values = download_floats(problem.backend, *tensor);
    tensor->type = DType::bf16;
    upload_as(problem.backend, values.data(), DType::f32, *tensor);
  }
  const cuda::TileOrder order{problem.make(DType::i32, 1, 3), {}, {}};
  const auto run = [&](bool is_roomy) {
    const cuda::AttentionCard card{problem.device.stream(), 1, is_roomy};
    problem.backend.zero(problem.attention.output);
    problem.backend.zero(problem.gradients.qkv);
    cuda::order_tiles(card, problem.attention, order);
    cuda::find_output(card, problem.attention, order);
    cuda::find_query_gradient(card, problem.attention, order, problem.gradients);
    return std::array{download_floats(problem.backend, problem.attention.output),
                      download_floats(problem.backend, problem.gradients.qkv)};
  };
  const auto roomy = run(true);
  const auto compact = run(false);
  // No value exceeds 1, so this is two roundings.
  const auto close = [](float a, float b) { return std::abs(a - b) <= 0x1p-8F; };
  CHECK(std::ranges::equal(roomy[0], compact[0], close));
  CHECK(std::ranges::equal(roomy[1], compact[1], close));
}
