#include "decoded_passes.hpp"

namespace pptrain {
namespace {

struct DecodedLists {
  std::vector<int64_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> packed_positions;
  std::vector<int32_t> sequences;
  std::vector<int32_t> lengths;
  std::vector<int32_t> last_rows;

  void add(int64_t first_token, int32_t place, int32_t begin, int32_t end) {
    for (int32_t position = begin; position < end; ++position) {
      tokens.push_back(first_token + position);
      positions.push_back(position);
      packed_positions.push_back(position - begin);
      sequences.push_back(place);
      lengths.push_back(end);
    }
    last_rows.push_back(static_cast<int32_t>(tokens.size()) - 1);
  }
};

}  // namespace

std::vector<DecodedPass> decoded_passes(Trial& trial, const std::vector<int32_t>& lengths) {
  constexpr int32_t generated = 4;
  const auto count = static_cast<int32_t>(lengths.size());
  std::vector<DecodedPass> passes;
  for (int32_t turn = 0; turn <= generated + 1; ++turn) {
    DecodedLists lists;
    int64_t prompt_rows = 0;
    for (const bool prompts : {true, false}) {
      prompt_rows = std::ssize(lists.tokens);
      for (int32_t i = 0, first_token = 0; i < count; first_token += lengths[i++]) {
        const int32_t step = turn - i % 2;
        const int32_t end = std::max(1, lengths[i] - generated) + step;
        if (step >= 0 && end <= lengths[i] && prompts == (step == 0))
          lists.add(first_token, count - 1 - i, prompts ? 0 : end - 1, end);
      }
    }
    if (lists.tokens.empty()) continue;
    const DecodedRows rows{trial.put(lists.positions), trial.put(lists.packed_positions), trial.put(lists.sequences),
                           trial.put(lists.lengths),   trial.put(lists.last_rows),        prompt_rows};
    passes.push_back({lists.tokens, rows});
  }
  return passes;
}

}  // namespace pptrain
