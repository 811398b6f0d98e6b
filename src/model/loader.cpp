#include "pptrain/model/loader.hpp"

#include <algorithm>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {
namespace {

// Small enough to stay in the processor's cache between reading and converting.
constexpr int64_t slice_bytes = 8 * mebibyte;

template <class Use>
void for_each_slice(const StoredMatrix& stored, int64_t most_bytes, const Use& use) {
  const int64_t step = std::max<int64_t>(1, most_bytes / stored.row_bytes());
  std::vector<std::byte> slice(std::min(step, stored.rows) * stored.row_bytes());
  for (int64_t first = 0; first < stored.rows; first += step) {
    const int64_t count = std::min(step, stored.rows - first);
    stored.read(first * stored.row_bytes(), std::span(slice).first(count * stored.row_bytes()));
    use(slice.data(), first, count);
    note_progress();
  }
}

}  // namespace

void Loader::load(const std::string& name, const Tensor& destination) const {
  const StoredMatrix stored = source.matrix(name, destination.rows, destination.columns);
  for_each_slice(stored, slice_bytes, [&](const std::byte* values, int64_t first, int64_t count) {
    upload_as(backend, values, stored.type, destination.row_range(first, count));
  });
}

void Loader::load_norm(const std::string& name, const ModelSpec& spec, const Tensor& destination) const {
  const int64_t rows = spec.head_norm == HeadNorm::separate ? destination.rows : 1;
  const std::vector<float> stored = source.matrix(name, rows, destination.columns).read_floats();
  std::vector<float> weights(destination.count());
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = stored[i % stored.size()] + spec.norm_offset;
  backend.upload(weights.data(), destination);
}

void Loader::load(const std::string& name, const FrozenMatrix& destination) const {
  if (destination.quantization == Quantization::none) return load(name, destination.values);
  if (source.has(tensor_names::scales_of(name))) {
    load(name, destination.values);
    return load(tensor_names::scales_of(name), destination.scales);
  }
  const StoredMatrix stored = source.matrix(name, destination.outputs(), destination.inputs());
  const DType type = destination.scales.type;
  if (stored.type != type && type != DType::f32) {
    refuse("the model's {} is in {} and its first layer in {}. Save the model again in one type", name,
           name_of(stored.type), name_of(type));
  }
  const int64_t room = staging.bytes() / size_of(type) * size_of(stored.type);
  for_each_slice(stored, std::min(slice_bytes, room), [&](const std::byte* values, int64_t first, int64_t count) {
    const Tensor weights = staging.reshaped(count, stored.columns, type);
    upload_as(backend, values, stored.type, weights);
    backend.quantize(weights, destination.output_range(first, count));
  });
}

}  // namespace pptrain
