#pragma once

#include "pptrain/generate/generation.hpp"

namespace pptrain {

/// Decides which sequences each pass of one replica takes. There is a group of sequences for each stage, and the groups
/// take turns, so that all stages have work. Every stage has a Batcher, and all get the same tokens and decide alike.
class Batcher {
 public:
  Batcher(const Prompts& prompts, const GenerationSettings& settings, const ModelSpec& model, const Layout& layout,
          int replica);

  bool is_done() const { return running_ == 0 && next_prompt_ >= prompts_.size(); }
  /// Lets waiting prompts join the group, and lists its next pass, which may be empty. The list is valid until
  /// `end_pass`.
  std::vector<Continuation> start_pass(int group);
  /// Takes a token for each sequence of the group's pass. The listener gets answers as they end.
  void end_pass(int group, std::span<const int32_t> tokens, const AnswerListener& listener);

 private:
  struct Sequence {
    int64_t prompt = 0;
    std::vector<int32_t> tokens;  ///< empty where the place is free
    bool is_cached = false;
  };

  RandomKey key_of(const Sequence& sequence) const;
  void extend(Sequence& sequence, int32_t token, const AnswerListener& listener);

  const Prompts& prompts_;
  const GenerationSettings& settings_;
  const ModelSpec& model_;
  const Layout& layout_;
  int64_t next_prompt_;
  int64_t running_ = 0;
  std::vector<Sequence> by_place_;
  std::vector<std::vector<int32_t>> passing_;  ///< the places in each group's pass
};

}  // namespace pptrain
