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

void upload_in_slices(Backend& backend, const StoredMatrix& stored, const Tensor& destination) {
  for_each_slice(stored, slice_bytes, [&](const std::byte* values, int64_t first, int64_t count) {
    upload_as(backend, values, stored.type, destination.row_range(first, count));
  });
}

}  // namespace

void Loader::load(const TensorSpec& tensor, const Tensor& destination) const {
  upload_in_slices(backend, source.stored(tensor, spec), destination);
}

void Loader::load_small(const TensorSpec& tensor, float scale, float offset, const Tensor& destination) const {
  const std::vector<float> stored = source.stored(tensor, spec).read_floats();
  std::vector<float> values(destination.count());
  for (size_t i = 0; i < values.size(); ++i) values[i] = stored[i % stored.size()] * scale + offset;
  backend.upload(values.data(), destination);
}

void Loader::load(const TensorSpec& tensor, const FrozenMatrix& destination) const {
  if (tensor.format == Quantization::none) return load(tensor, destination.values);
  if (const std::optional<PackedWeight> packed = source.packed(tensor)) {
    upload_in_slices(backend, packed->codes, destination.values);
    return upload_in_slices(backend, packed->scales, destination.scales);
  }
  const StoredMatrix stored = source.stored(tensor, spec);
  const DType type = destination.scales.type;
  if (stored.type != type && type != DType::f32) {
    refuse("the model's {} is in {} and its first layer in {}. Save the model again in one type", tensor.name,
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
