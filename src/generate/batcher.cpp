#include "batcher.hpp"

#include <utility>

#include "pptrain/base/error.hpp"

namespace pptrain {

Batcher::Batcher(const Prompts& prompts, const GenerationSettings& settings, const ModelSpec& model,
                 const Layout& layout, int replica)
    : prompts_(prompts),
      settings_(settings),
      model_(model),
      layout_(layout),
      next_prompt_(replica),
      by_place_(layout.cache.sequences),
      passing_(layout.stages) {}

RandomKey Batcher::key_of(const Sequence& sequence) const {
  return random_key(settings_.seed, "sample").with(sequence.prompt).with(sequence.tokens.size());
}

std::vector<Continuation> Batcher::start_pass(int group) {
  std::vector<Continuation> pass;
  int64_t room = layout_.token_capacity;
  const auto offer = [&](int32_t place) {
    const Sequence& sequence = by_place_[place];
    const Continuation next{sequence.tokens, place, sequence.is_cached, static_cast<uint32_t>(key_of(sequence).bits)};
    if (next.rows() > room) return;
    room -= next.rows();
    pass.push_back(next);
  };
  // Cached sequences never wait. A prompt that finds no room does, until the group's next turn.
  for (const bool cached : {true, false}) {
    for (int32_t place = group; place < std::ssize(by_place_); place += layout_.stages) {
      Sequence& sequence = by_place_[place];
      if (!cached && sequence.tokens.empty() && next_prompt_ < prompts_.size() &&
          std::ssize(prompts_[next_prompt_]) <= room) {
        sequence.prompt = std::exchange(next_prompt_, next_prompt_ + layout_.replicas);
        sequence.tokens.assign(prompts_[sequence.prompt].begin(), prompts_[sequence.prompt].end());
        ++running_;
      }
      if (!sequence.tokens.empty() && sequence.is_cached == cached) offer(place);
    }
  }
  std::stable_partition(pass.begin(), pass.end(), [](const Continuation& sequence) { return !sequence.is_cached; });
  for (const Continuation& sequence : pass) passing_[group].push_back(sequence.place);
  return pass;
}

void Batcher::end_pass(int group, std::span<const int32_t> tokens, const AnswerListener& listener) {
  const std::vector<int32_t> places = std::exchange(passing_[group], {});
  expect(tokens.size() == places.size(), "a token for each sequence");
  for (size_t i = 0; i < places.size(); ++i) extend(by_place_[places[i]], tokens[i], listener);
}

void Batcher::extend(Sequence& sequence, int32_t token, const AnswerListener& listener) {
  if (settings_.random_tokens) token = static_cast<int32_t>(key_of(sequence).bits % model_.vocabulary);
  if (token == no_token)
    fail("the model's output is not finite. Check the weights for NaN; some models overflow in fp16");
  const int64_t cached = std::ssize(sequence.tokens);
  const bool stops = std::ranges::count(prompts_.stop_tokens, token) > 0;
  if (!stops) sequence.tokens.push_back(token);
  if (!stops && listener.on_token) listener.on_token(sequence.prompt, token);
  sequence.is_cached = !outdates_cache(model_, cached, cached + 1);
  const auto answer = std::span(sequence.tokens).subspan(prompts_[sequence.prompt].size());
  if (!stops && std::ssize(answer) < settings_.most_tokens) return;
  listener.on_answer(sequence.prompt, {{answer.begin(), answer.end()}, stops});
  sequence = {};
  --running_;
}

}  // namespace pptrain
