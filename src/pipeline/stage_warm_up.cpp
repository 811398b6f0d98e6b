// CUDA loads a kernel at its first launch, and that can deadlock against a transfer that waits on the device. So each
// kind of layer, the head and the optimizer run at every size before the first transfer.

#include <set>

#include "pptrain/base/activity.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {
namespace {

/// One of the range's layers for each list of operations that they run.
std::vector<const DecoderLayer*> distinct_layers(const RangeMemory& range, const std::vector<int>& representatives) {
  std::set<std::pair<int, RecomputePolicy>> seen;
  std::vector<const DecoderLayer*> layers;
  for (const DecoderLayer& layer : range.layers) {
    if (seen.emplace(representatives[layer.index()], std::min(layer.policy(), RecomputePolicy::recompute)).second)
      layers.push_back(&layer);
  }
  return layers;
}

}  // namespace

void Stage::warm_up(const Work& work, const DecoderLayer& layer) {
  const Pass pass = pass_of(work);
  const Tensor input = work.in(work.range.inputs);
  weight_stream_.await(layer.index(), Direction::forward);
  pass.measure(layer.forward_input(pass, input));
  layer.forward(pass, input, layer.forward_input(pass, work.in(work.range.outputs)));
  if (!pass.has_backward) return;
  const MatmulInput gradient = layer.gradient_input(pass, work.in(work.range.gradients));
  pass.measure(gradient);
  if (layer.has_backward()) layer.backward(pass, input, gradient);
  if (layer.index() == 0 && pass.options.adapter->embedding_rows())
    pass.options.adapter->embedding_rows()->backward(backend_, work.tokens.tokens, gradient.values);
}

void Stage::warm_up(const MicroBatch& blank, const Task& task) {
  const std::vector<int> representatives = model_.representatives();
  for (const auto& [index, range] : ranges_) {
    const Work work{range, blank, 0, task};
    for (const Ring* ring : {&range.inputs, &range.outputs, &range.gradients}) backend_.zero(work.in(*ring));
    start_forward(work, pass_of(work));
    for (const DecoderLayer* layer : distinct_layers(range.memory, representatives)) warm_up(work, *layer);
    if (ends_model(range)) run_head(work);
  }
}

void Stage::warm_up(const Adapter& trained) {
  note_progress("running each kernel once");
  const Int8Choice all = all_in_int8(model_.spec.tensors);
  const bool generates = layout_.cache.sequences > 0;  // and so never trains
  std::vector<Task> tasks{{{.adapter = &trained}, Scoring{}},
                          generates ? Task{{}, Scoring{}} : Task{{.adapter = &trained, .dropout = true}, Training{0}}};
  // Any matmul may have to stay exact, so both arithmetics run.
  if (layout_.int8_matmul) tasks.push_back({{.adapter = &trained, .dropout = true, .int8_choice = all}, Training{0}});
  const size_t at_every_size = tasks.size();
  // These launch further kernels of our own, which unlike the library's are the same at every size.
  std::vector<double> errors(all.size());
  std::array<Int8Choice, 2> one_way{all, all};
  for (size_t entry = 0; entry < all.size(); ++entry) one_way[entry % 2][entry] = 0;
  if (layout_.int8_matmul) {
    for (const Int8Choice& choice : one_way) tasks.push_back({{&trained, true, choice}, Training{0}});
    tasks.push_back({{&trained, true, all}, Training{0, errors}});
    tasks.push_back({{.int8_choice = all}, Scoring{}});
  }

  const int64_t row_multiple = traits_of(layout_.device).row_multiple;
  for (int64_t rows = layout_.token_multiple; rows <= layout_.token_capacity; rows += layout_.token_multiple) {
    // The head has only a few sizes, which come round in turn.
    const int64_t targets = (rows / layout_.token_multiple - 1) * row_multiple % Head::chunk_tokens + row_multiple;
    const MicroBatch blank{std::vector(rows, 0), std::vector(rows, 0), std::vector<uint32_t>(rows),
                           std::vector(targets, -1), std::vector(targets, ignored_label)};
    for (const Task& task : tasks) warm_up(blank, task);
    backend_.finish();
    while (tasks.size() > at_every_size) tasks.pop_back();
  }
  if (generates) warm_up_decoding();
  add_gradient_squares(trained);
  update({}, trained.index());
  trained.clear(backend_);
  backend_.zero(memory_.scratch.totals);
}

}  // namespace pptrain
