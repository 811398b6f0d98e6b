#include "pptrain/model/linear.hpp"

namespace pptrain {
namespace {

std::vector<const TensorSpec*> tensors_of(const LayerPlacement& place, const LinearSpec& spec, const char* ending) {
  std::vector<const TensorSpec*> tensors;
  tensors.reserve(spec.projections.size());
  for (const Projection& projection : spec.projections) tensors.push_back(&place.tensor(projection.name, ending));
  return tensors;
}

}  // namespace

FrozenMatrix take_frozen(LayerPlacement& place, const LinearSpec& spec, Quantization format) {
  const auto take = [&](DType type, int64_t rows, int64_t columns) {
    return place.matrix_arena().take(Purpose::weights, type, rows, columns);
  };
  const int64_t matrices = std::max(spec.experts, 1);
  const int64_t outputs = matrices * spec.outputs();
  if (format == Quantization::none)
    return {format, take(place.precision, outputs, spec.inputs), {}, {}, spec.output_scale};
  const DType scale_type = format == Quantization::mxfp4 ? DType::u8 : place.model.spec.scale_type();
  FrozenMatrix matrix{format,
                      take(DType::u8, outputs, spec.inputs / weights_per_element(format)),
                      take(scale_type, outputs, spec.inputs / weights_per_scale(format)),
                      {},
                      spec.output_scale};
  if (place.int8_matmul) {
    matrix.absmax = {place.arena.take(Purpose::weights, DType::f32, 1, outputs),
                     place.arena.take(Purpose::weights, DType::f32, 1, matrices * spec.inputs)};
  }
  return matrix;
}

void LinearScratchSizes::cover(const LinearScratchSizes& other) {
  for (const auto size :
       {&LinearScratchSizes::whole_weights, &LinearScratchSizes::thinnest_slice, &LinearScratchSizes::input_or_result,
        &LinearScratchSizes::low_rank, &LinearScratchSizes::dropped, &LinearScratchSizes::normalized})
    this->*size = std::max(this->*size, other.*size);
}

LinearScratch::LinearScratch(const Placement& place, const LinearScratchSizes& sizes, int64_t dequantized_bytes) {
  const auto take = [&](DType type, int64_t rows, int64_t columns) {
    return place.arena.take(Purpose::scratch, type, rows, columns);
  };
  const int64_t wanted = std::min(sizes.whole_weights, dequantized_bytes / size_of(place.precision));
  matmul.dequantized = take(place.precision, 1, std::max(sizes.thinnest_slice, wanted));
  if (place.int8_matmul) {
    matmul.accumulators = take(DType::i32, 1, sizes.input_or_result);
    codes = take(DType::i8, 1, sizes.input_or_result);
    for (Tensor* list : {&absmax, &dots, &residual_absmax, &residual_inverse_rms, &residual_gradient_absmax})
      *list = take(DType::f32, 1, place.tokens);
  }
  normalized = take(place.precision, 1, sizes.normalized);
  low_rank_gradient = take(place.precision, 1, sizes.low_rank);
  dropped = take(place.precision, 1, sizes.dropped);
}

Linear::Linear(LayerPlacement& place, const LinearSpec& spec, LinearRole role, int64_t rows)
    : weights_(tensors_of(place, spec, "weight")),
      biases_(spec.has_bias ? tensors_of(place, spec, "bias") : std::vector<const TensorSpec*>()),
      matmul_(weights_[0]->projection->matmul),
      role_(role),
      rows_(rows),
      room_for_(&place.model.adapter),
      frozen_(take_frozen(place, spec, weights_[0]->format)),
      bias_(place.arena.take(Purpose::weights, DType::f32, 1, spec.has_bias ? outputs() : 0)) {
  expect(std::ranges::count(weights_, frozen_.quantization, &TensorSpec::format) == std::ssize(weights_),
         "the projections of one matmul to have one format");
  const int64_t adapted =
      std::ranges::count_if(weights_, [&](const TensorSpec* weight) { return room_for_->adapts(*weight); });
  low_rank_ = place.save(rows, adapted * room_for_->stored_rank());
  before_gains_ = place.save(rows, room_for_->dora && adapted > 0 ? outputs() : 0);
}

LinearScratchSizes Linear::scratch_sizes() const {
  const int64_t wider = std::max(inputs(), outputs());
  const bool dequantizes = frozen_.quantization != Quantization::none || !before_gains_.empty();
  return {.whole_weights = dequantizes ? inputs() * outputs() : 0,
          .thinnest_slice = dequantizes ? block_size * wider : 0,
          .input_or_result = rows_ * wider,
          .low_rank = low_rank_.whole(0).count(),
          .dropped = room_for_->dropout > 0 && !low_rank_.empty() ? rows_ * inputs() : 0,
          .normalized = role_ == LinearRole::starts_block ? rows_ * inputs() : 0};
}

int64_t Linear::rank_groups() const {
  return is_adapted()
             ? low_rank_.whole(0).columns / room_for_->stored_rank() * divide_up(room_for_->stored_rank(), group_ranks)
             : 0;
}

void Linear::load(const Loader& loader) const {
  for (size_t i = 0; i < weights_.size(); ++i) {
    const int64_t first = weights_[i]->projection->first_output;
    loader.load(*weights_[i], frozen_.output_range(first, weights_[i]->rows));
    if (!biases_.empty())
      loader.load_small(*biases_[i], frozen_.output_scale, 0, bias_.column_range(first, weights_[i]->rows));
  }
  for (const Direction direction : {Direction::forward, Direction::backward}) {
    if (!frozen_.absmax_for(direction).empty()) loader.backend.measure_int8_absmax(frozen_, direction);
  }
}

}  // namespace pptrain
