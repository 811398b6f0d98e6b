#include "pptrain/generate/generation.hpp"

#include <utility>

#include "batcher.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/comm/messages.hpp"

namespace pptrain {
namespace {

/// Brings the answers of all replicas to rank 0, and there into the prompts' order.
class AnswerCollector {
 public:
  AnswerCollector(Messages& messages, const Layout& layout, int rank, const AnswerListener& listener)
      : messages_(messages), layout_(layout), rank_(rank), listener_(listener) {}

  /// For the answers of this rank's replica.
  void add(int64_t prompt, Answer answer) {
    if (rank_ == 0) return keep(prompt, std::move(answer));
    if (layout_.stage_of(rank_) > 0) return;
    answer.tokens.insert(answer.tokens.end(), {static_cast<int32_t>(prompt), answer.stopped ? 1 : 0});
    messages_.send(std::move(answer.tokens), 0);
  }

  void take_arrived() {
    for (int replica = 1; rank_ == 0 && replica < layout_.replicas; ++replica) {
      while (const auto message = messages_.try_receive(layout_.rank_of(replica, 0))) take(*message);
    }
  }

  void await_all(int64_t count) {
    note_progress("waiting for the other replicas' answers");
    wait_until([&] {
      take_arrived();
      return rank_ > 0 || next_ == count;
    });
  }

 private:
  void take(const Messages::Message& message) {
    keep(message.end()[-2], {{message.begin(), message.end() - 2}, message.back() == 1});
  }

  void keep(int64_t prompt, Answer answer) {
    early_.emplace(prompt, std::move(answer));
    for (; early_.contains(next_); ++next_) listener_.on_answer(next_, early_.extract(next_).mapped());
  }

  Messages& messages_;
  const Layout& layout_;
  int rank_;
  const AnswerListener& listener_;
  std::map<int64_t, Answer> early_;
  int64_t next_ = 0;
};

/// The last stage sends the tokens that it draws to the others, which need them only at the group's next turn.
void take_turns(const World& world, const GeneratingModel& model, const DrawSettings& draw, Batcher& batcher,
                Messages& messages, const AnswerListener& listener, const std::function<void()>& between_turns) {
  const Layout& layout = model.layout;
  const int replica = layout.replica_of(world.rank());
  const int last_rank = layout.rank_of(replica, layout.stages - 1);
  std::vector<std::optional<std::vector<int32_t>>> drawn(layout.stages);  // for each group that is in a pass
  const auto await_tokens = [&] {
    if (auto tokens = messages.try_receive(last_rank)) return std::move(*tokens);
    model.stage.finish_decoding();  // the tokens follow from these passes, so a fault in them shows here
    return messages.receive(last_rank);
  };
  for (int group = 0, turn = 0; !batcher.is_done(); group = (group + 1) % layout.stages) {
    if (const auto own = std::exchange(drawn[group], std::nullopt))
      batcher.end_pass(group, world.rank() == last_rank ? *own : await_tokens(), listener);
    const std::vector<Continuation> pass = batcher.start_pass(group);
    if (pass.empty()) continue;
    drawn[group] = model.stage.decode(turn++, pass, draw, model.options);
    for (int stage = 0; world.rank() == last_rank && stage + 1 < layout.stages; ++stage)
      messages.send(*drawn[group], layout.rank_of(replica, stage));
    between_turns();
  }
  model.stage.finish_decoding();
}

}  // namespace

std::span<const int32_t> Prompts::operator[](int64_t index) const {
  const int64_t begin = index == 0 ? 0 : ends[index - 1];
  return std::span(tokens).subspan(begin, ends[index] - begin);
}

void Prompts::add(std::span<const int32_t> prompt) {
  expect(!prompt.empty(), "a prompt to have a token");
  tokens.insert(tokens.end(), prompt.begin(), prompt.end());
  ends.push_back(std::ssize(tokens));
}

void Prompts::broadcast(const World& world) {
  note_progress("waiting for the prompts");
  world.broadcast(tokens);
  world.broadcast(ends);
  world.broadcast(stop_tokens);
}

void generate(const World& world, const GeneratingModel& model, const Prompts& prompts,
              const GenerationSettings& settings, const AnswerListener& listener) {
  Messages messages(world);
  world.guard([&] {
    AnswerCollector collector(messages, model.layout, world.rank(), listener);
    Batcher batcher(prompts, settings, model.spec, model.layout, model.layout.replica_of(world.rank()));
    const AnswerListener own{[&](int64_t prompt, const Answer& answer) { collector.add(prompt, answer); },
                             world.is_root() ? listener.on_token : nullptr};
    take_turns(world, model, settings.draw, batcher, messages, own, [&] { collector.take_arrived(); });
    collector.await_all(prompts.size());
    messages.flush();
  });
}

}  // namespace pptrain
