#include "answering.hpp"

#include "pptrain/base/log.hpp"

namespace pptrain {

void answer_all(const World& world, const GeneratingModel& model, const Prompts& prompts,
                const GenerationSettings& settings, const std::function<void(int64_t, const Answer&)>& on_answer) {
  const Stopwatch clock;
  int64_t tokens = 0;
  int64_t cut = 0;
  std::optional<ProgressBar> bar(std::in_place, "Answering", prompts.size());
  generate(world, model, prompts, settings, {[&](int64_t prompt, const Answer& answer) {
             tokens += std::ssize(answer.tokens);
             cut += answer.stopped ? 0 : 1;
             on_answer(prompt, answer);
             bar->update(prompt + 1, fmt::format("{} answers", prompt + 1));
           }});
  bar.reset();
  if (!world.is_root()) return;
  log("Answers: {}, up to {} at once, with {} tokens in {:.2f} s{}", prompts.size(),
      std::min(prompts.size(), model.layout.cache.sequences * model.layout.replicas), tokens, clock.seconds(),
      cut == 0 ? "" : fmt::format("; {} were cut at --max-tokens {}", cut, settings.most_tokens));
}

}  // namespace pptrain
