#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "counters.hpp"
#include "device.hpp"
#include "pptrain/pipeline/stage.hpp"
#include "pptrain/runtime/conformance.hpp"
#include "vectors.cuh"

using namespace pptrain;
using gpusim::testing::Device;

namespace {

class ZeroWeights final : public WeightSource {
 public:
  bool has(const std::string& name) const override { return name.ends_with(".weight"); }
  StoredMatrix matrix(const std::string& /*name*/, int64_t rows, int64_t columns) override {
    return {[](int64_t /*offset*/, std::span<std::byte> /*zeros*/) {}, DType::bf16, rows, columns};
  }
};

DType native_precision() { return visible_gpus()[0].architecture < 80 ? DType::f16 : DType::bf16; }

}  // namespace

TEST_CASE("the CUDA backend conforms") {
  Gpu gpu = visible_gpus()[0];
  gpu.processors = 1;  // so that blocks which share out tiles get several each, as they do in a real job
  for (const DType precision : {DType::bf16, DType::f16}) {
    if (precision == DType::bf16 && native_precision() == DType::f16) continue;
    for (const Comparison& result :
         check_conformance(*make_cuda_backend(gpu), precision, Depth::full, static_cast<uint64_t>(precision))) {
      CHECK_MESSAGE(result.error <= result.bound, result.name);
    }
  }
}

TEST_CASE("adapters' gradients over more tokens than the workspace holds equal those of the library's GEMMs") {
  constexpr int64_t tokens = 180'224;
  constexpr int64_t rank = 8;
  constexpr int64_t width = most_deltas * rank;
  const Device device(1);
  Backend& backend = *device.backend;
  std::vector<DeviceMemory> memory;
  // Small whole numbers, so that every order of a sum gives the same.
  const auto matrix = [&](DType type, int64_t rows, uint64_t seed) {
    const Tensor tensor{memory.emplace_back(backend.allocate(rows * width * size_of(type))).get(), type, rows, width,
                        width};
    std::vector<float> values(tensor.count());
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::round(2 * RandomKey{seed}.with(i).uniform());
    upload_as(backend, values.data(), DType::f32, tensor);
    return tensor;
  };
  const Tensor incoming = matrix(native_precision(), tokens, 0);
  const Tensor lows = matrix(native_precision(), tokens, 1);
  const Tensor factors = matrix(native_precision(), rank, 2);
  const auto gradients = [&](bool by_library) {
    const Tensor of_lows = matrix(native_precision(), tokens, 3);
    const Tensor of_factors = matrix(DType::f32, rank, 4);
    InputPreparation preparation{.scale = 2};
    for (int64_t first = 0; first < width; first += rank) {
      const auto own = [&](const Tensor& all) { return all.column_range(first, rank); };
      preparation.thin_matmuls.push_back({own(factors), own(of_lows), first, {}, own(of_factors), own(lows)});
    }
    by_library ? backend.run_thin_matmuls(incoming, preparation) : backend.prepare_input({incoming}, preparation);
    return std::pair(download_floats(backend, of_lows), download_floats(backend, of_factors));
  };
  CHECK((gradients(false) == gradients(true)));
}

TEST_CASE("requantized weights do not depend on how many blocks share the work") {
  constexpr int64_t outputs = 832;
  constexpr int64_t inputs = 640;
  std::vector<float> weights(outputs * inputs);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = RandomKey{}.with(i).uniform();
  const auto requantized = [&](int processors, Quantization format, Direction direction) {
    Gpu gpu = visible_gpus()[0];
    gpu.processors = processors;
    const auto backend = make_cuda_backend(gpu);
    std::vector<DeviceMemory> memory;
    const auto take = [&](DType type, int64_t rows, int64_t columns) {
      return Tensor{memory.emplace_back(backend->allocate(rows * columns * size_of(type))).get(), type, rows, columns,
                    columns};
    };
    const Tensor original = take(DType::bf16, outputs, inputs);
    upload_as(*backend, weights.data(), DType::f32, original);
    const FrozenMatrix matrix{format,
                              take(DType::u8, outputs, inputs / weights_per_element(format)),
                              take(DType::bf16, outputs, inputs / block_size),
                              {take(DType::f32, 1, outputs), take(DType::f32, 1, inputs)}};
    const int64_t rows = matrix.absmax_for(direction).columns;
    const Tensor codes = take(DType::i8, rows, outputs * inputs / rows);
    backend->quantize(original, matrix);
    backend->measure_int8_absmax(matrix, direction);
    backend->requantize_to_int8(matrix, direction, codes);
    std::vector<int8_t> found(codes.count());
    backend->download(codes, found.data());
    for (auto row = found.begin(); row != found.end(); row += codes.columns) {
      const auto [lowest, highest] = std::minmax_element(row, row + codes.columns);
      REQUIRE(std::max<int>(-*lowest, *highest) == 127);
    }
    return found;
  };
  for (const Quantization format : {Quantization::nf4, Quantization::int8}) {
    for (const Direction direction : {Direction::forward, Direction::backward})
      CHECK((requantized(1, format, direction) == requantized(100, format, direction)));
  }
}

TEST_CASE("the device converts and scales an upload as the host does") {
  std::vector<float> values(1000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = RandomKey{}.with(i).uniform();
  const Device device(std::ssize(values));
  Backend& backend = *device.backend;
  std::vector<std::byte> stored(device.tensor.bytes());
  for (const DType from : {DType::bf16, DType::f16, DType::f32}) {
    convert(values.data(), DType::f32, stored.data(), from, std::ssize(values));
    for (const auto& [to, scale] : {std::pair(DType::bf16, 1.0F), {DType::bf16, 45.25F}, {DType::f16, 1}}) {
      const Tensor rows = device.tensor.reshaped(25, 40, to);
      backend.upload_scaled(stored.data(), from, scale, rows);
      const std::vector<float> on_device = download_floats(backend, rows);
      backend.Backend::upload_scaled(stored.data(), from, scale, rows);
      CHECK((on_device == download_floats(backend, rows)));
    }
  }
}

TEST_CASE("a soft cap bounds any logit, and passes NaN on") {
  CHECK(cuda::capped(1e6F, 30) == 30);
  CHECK(cuda::capped(-1e6F, 30) == -30);
  CHECK(std::isnan(cuda::capped(NAN, 30)));
}

TEST_CASE("an upload that goes round the pinned memory more than once arrives whole") {
  std::vector<float> values(40 * mebibyte + 3);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 1'000'003);
  const Device device(std::ssize(values));
  device.backend->upload(values.data(), device.tensor);
  CHECK((device.read() == values));
}

TEST_CASE("a step waits for the device once and allocates nothing, however many micro-batches it has") {
  const ModelSpec spec =
      quantized(parse_model_spec(R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64,
      "intermediate_size": 128, "vocab_size": 100, "num_attention_heads": 1})"),
                Quantization::nf4);
  const ModelSetup model{spec, {.rank = 4, .alpha = 8, .dropout = 0.1, .targets = spec.tensors.targets()}};
  const Layout layout{.device = DeviceKind::cuda,
                      .precision = native_precision(),
                      .int8_matmul = true,
                      .ranks = {0},
                      .ranges = {{0, 0, 2}},
                      .recompute = {RecomputePolicy::keep, RecomputePolicy::offload},
                      .streamed_layers = {},
                      .memory_options = {{true, mebibyte, 128}},
                      .micro_batch_tokens = 100,
                      .token_capacity = 128,
                      .token_multiple = 128,
                      .cache = {}};
  const World world(300);
  const Device device(1);
  const auto transport = make_mpi_transport(world, *device.backend);
  Stage stage(model, layout, 0, *device.backend, *transport);
  ZeroWeights weights;
  stage.load(weights);
  Examples batch;
  const std::vector<int32_t> tokens(100, 5);
  for (int id = 0; id < 6; ++id) batch.add({tokens, tokens, id});

  const gpusim::Counters before = gpusim::counters();
  const StageTotals totals =
      stage.train(pack(batch, layout, 0, {}), {&stage.adapter(), true, all_in_int8(spec.tensors)}, 1);
  CHECK(totals.loss == doctest::Approx(6 * 99 * std::log(100)));
  CHECK(gpusim::counters().host_waits == before.host_waits + 1);
  CHECK(gpusim::counters().allocations == before.allocations);
}
