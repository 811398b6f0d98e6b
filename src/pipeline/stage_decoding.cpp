// One pass of generation through a stage.

#include "decoded_batch.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/pipeline/stage.hpp"

namespace pptrain {

DecodedBatch::DecodedBatch(std::span<const Continuation> sequences, const DrawSettings& draw_settings,
                           const Layout& layout, Backend& backend, const Tensor& memory)
    : settings(draw_settings) {
  std::vector<int32_t> packed_positions;
  std::vector<int32_t> places;
  std::vector<int32_t> last_rows;
  std::vector<int32_t> keys;
  int64_t prompt_rows = 0;
  for (const Continuation& sequence : sequences) {
    expect(sequence.is_cached || prompt_rows == packed.rows(), "prompts to come first");
    const auto length = static_cast<int32_t>(sequence.tokens.size());
    const auto first = static_cast<int32_t>(length - sequence.rows());
    for (int32_t position = first; position < length; ++position) {
      packed.tokens.push_back(sequence.tokens[position]);
      packed.positions.push_back(position);
      packed_positions.push_back(position - first);
      places.push_back(sequence.place);
      lengths.push_back(length);
    }
    if (!sequence.is_cached) prompt_rows = packed.rows();
    last_rows.push_back(static_cast<int32_t>(packed.rows()) - 1);
    keys.push_back(static_cast<int32_t>(sequence.draw_key));
  }
  const int64_t count = packed.rows();
  const int64_t few = decoded_row_multiple(layout.device);
  const bool is_small = prompt_rows == 0 && count <= traits_of(layout.device).row_multiple;
  const int64_t size = round_up(count, is_small ? few : layout.token_multiple);
  expect(size <= layout.token_capacity, "a pass to fit a micro-batch");
  packed.tokens.resize(size);
  packed.token_keys.resize(size);
  last_rows.resize(size, -1);

  std::vector<int32_t> all;
  for (auto* list : {&packed.positions, &packed_positions, &places, &lengths, &last_rows, &keys}) {
    list->resize(size);
    all.insert(all.end(), list->begin(), list->end());
  }
  const Tensor lists = memory.reshaped(list_count, size);
  backend.upload(all.data(), lists.top(list_count - 1));
  const auto list = [&](int64_t index, int64_t used) { return lists.row_range(index, 1).column_range(0, used); };
  const int64_t draws = std::ssize(sequences);
  rows = {list(0, count), list(1, size), list(2, count), list(3, count), list(4, draws), prompt_rows};
  head_rows = list(4, round_up(draws, few));
  draw_keys = list(5, draws);
  drawn = list(6, draws);
}

std::vector<int32_t> Stage::decode(int turn, std::span<const Continuation> sequences, const DrawSettings& settings,
                                   const PassOptions& options) {
  expect(layout_.chunks == 1 && layout_.cache.sequences > 0, "a layout for generation");
  note_progress("generating");
  const auto& [index, range] = *ranges_.begin();
  const DecodedBatch batch(sequences, settings, layout_, backend_, memory_.scratch.decoding_lists);
  const Task task{options, &batch};
  const Work work{range, batch.packed, turn, task};
  if (index > 0) perform({Action::Kind::receive_input, turn, index}, work);
  perform({Action::Kind::forward, turn, index}, work);
  std::vector<int32_t> tokens(ends_model(range) ? sequences.size() : 0);
  ends_model(range) ? backend_.download(batch.drawn, tokens.data())
                    : perform({Action::Kind::send_output, turn, index}, work);
  return tokens;
}

void Stage::finish_decoding() {
  ranges_.begin()->second.outputs.acquire_all();
  backend_.finish();
}

void Stage::draw_tokens(const Pass& pass, const DecodedBatch& batch, const Tensor& hidden) {
  const ProfileScope scope(backend_, labels::head);
  for (int64_t first = 0; first < batch.drawn.columns; first += Head::chunk_tokens) {
    const auto chunk = [&](const Tensor& list) {
      return list.column_range(first, std::min(Head::chunk_tokens, list.columns - first));
    };
    const Tensor logits = memory_.head->logits(pass, hidden, chunk(batch.head_rows));
    const Tensor drawn = chunk(batch.drawn);
    backend_.decoding()->draw({logits.top(drawn.columns), model_.spec.vocabulary, model_.spec.logit_cap, batch.settings,
                               chunk(batch.draw_keys), drawn});
  }
}

void Stage::warm_up_decoding() {
  const int64_t step = decoded_row_multiple(layout_.device);
  const std::vector<int32_t> zeros(traits_of(layout_.device).row_multiple);
  const auto run_once = [&](int64_t count, int64_t length, bool is_cached) {
    std::vector<Continuation> sequences(count);
    for (int32_t place = 0; place < count; ++place)
      sequences[place] = {std::span(zeros).first(length), place, is_cached};
    const DecodedBatch batch(sequences, {}, layout_, backend_, memory_.scratch.decoding_lists);
    for (const Adapter* applied : std::array<const Adapter*, 2>{&adapter(), nullptr})
      warm_up(batch.packed, {{.adapter = applied}, &batch});
  };
  // The matmul of a few rows has a kernel for each power of two, and the library's GEMMs one for each size.
  for (int64_t length = step / 2; length < std::ssize(zeros); length *= 2) run_once(1, length, false);
  for (int64_t count = step; count < layout_.cache.sequences + step; count += step)
    run_once(std::min(count, layout_.cache.sequences), 1, true);
}

}  // namespace pptrain
