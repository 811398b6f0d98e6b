#include "pptrain/runtime/roofline.hpp"

#include <algorithm>
#include <cmath>

#include "pptrain/base/activity.hpp"
#include "pptrain/runtime/random_weights.hpp"

namespace pptrain {
namespace {

constexpr int64_t smallest_side = 512;
constexpr int64_t largest_side = 8192;
constexpr double long_enough = 0.01;  // seconds for one call
constexpr int calls = 4;

using Squares = std::array<Tensor, 3>;

/// Of one call.
double best_seconds(Backend& backend, const std::function<void()>& work) {
  double seconds = INFINITY;
  for (int round = 0; round < 3; ++round) {
    const Timestamp start = backend.stamp();
    for (int call = 0; call < calls; ++call) work();
    const Timestamp end = backend.stamp();
    backend.finish();
    seconds = std::min(seconds, (end() - start()) / calls);
  }
  return seconds;
}

/// Doubles the squares until a call takes long enough. `work` returns its amount; the last size's best rate counts,
/// since small ones would measure a cache.
double rate_of(Backend& backend, DType type, const std::function<double(const Squares&)>& work) {
  RandomWeights source(type);  // zeros draw less power, and so would run faster than real weights
  double rate = 0;
  for (int64_t side = smallest_side; side <= largest_side; side *= 2) {
    const int64_t bytes = 3 * side * side * size_of(type);
    if (side > smallest_side && bytes > backend.free_bytes() / 2) break;
    const DeviceMemory memory = backend.allocate(bytes);
    const Tensor all{memory.get(), type, 3 * side, side, side};
    backend.upload(source.matrix("", all.rows, side).read_rows(0, all.rows).data(), all);
    const Squares squares{all.top(side), all.row_range(side, side), all.row_range(2 * side, side)};
    const double amount = work(squares);
    backend.finish();
    const double seconds = best_seconds(backend, [&] { work(squares); });
    rate = amount / seconds;
    if (seconds > long_enough) break;
  }
  return rate;
}

}  // namespace

Roofline measure_roofline(Backend& backend, DType precision) {
  note_progress("measuring the device's speed");
  const auto matmul = [&](const Squares& squares) {
    backend.matmul(squares[0], transpose(squares[1]), 1, squares[2], Write::replace);
    return 2 * std::pow(squares[0].rows, 3);
  };
  // The CPU's copy has one thread, so its sum shows more of the memory's rate.
  const auto move_bytes = [&](const Squares& squares) {
    const bool adds = backend.kind() == DeviceKind::cpu;
    adds ? backend.add(squares[0], {squares[1]}, {squares[2]}) : backend.copy(squares[0], squares[2]);
    return static_cast<double>((adds ? 3 : 2) * squares[0].bytes());
  };
  // The bytes of random floats serve as codes, and a square of f32 as the i32 result.
  const auto int8_matmul = [&](const Squares& squares) {
    const int64_t side = squares[0].rows;
    backend.matmul(squares[0].reshaped(side, side, DType::i8), transpose(squares[1].reshaped(side, side, DType::i8)), 1,
                   squares[2].reshaped(side, side, DType::i32), Write::replace);
    return 2 * std::pow(side, 3);
  };
  return {rate_of(backend, precision, matmul), rate_of(backend, precision, move_bytes),
          rate_of(backend, DType::f32, int8_matmul)};
}

double measure_host_link(Backend& backend) {
  constexpr int64_t bytes = 32 * mebibyte;
  const DeviceMemory host = backend.allocate_pinned(bytes);
  const DeviceMemory device = backend.allocate(bytes);
  const std::unique_ptr<CopyStream> stream = backend.make_copy_stream();
  return bytes / best_seconds(backend, [&] {
           stream->copy({host.get(), DType::u8, 1, bytes, bytes}, {device.get(), DType::u8, 1, bytes, bytes});
           stream->acquire();
         });
}

}  // namespace pptrain
