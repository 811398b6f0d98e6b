#pragma once

// Records as prompts, for generation.

#include <functional>

#include "pptrain/config/data_source.hpp"
#include "pptrain/data/examples.hpp"
#include "pptrain/text/chat.hpp"

namespace pptrain {

enum class PromptForm : uint8_t { chat, text, ids };

struct PromptRecord {
  std::string json;
  PromptForm form = PromptForm::chat;
  std::vector<int32_t> tokens{};  ///< up to its last answer, or all if it has none

  /// As one line of JSON. An `output` of the record's own becomes `expected_output`.
  std::string with(const ChatJson& added) const;
};

struct PromptSetup {
  std::function<const Tokenizer&()> tokenizer;  ///< records of ids need none
  ChatTemplates templates;
  int vocabulary;
};

/// Reads records as the table `like` would, except that they may lack their answers. Refuses a bad one, and an empty
/// file.
std::vector<PromptRecord> read_prompts(const fs::path& path, DataSource like, const PromptSetup& setup);

struct PromptAndAnswer {
  std::span<const int32_t> prompt;
  std::span<const int32_t> answer;
};
/// The answer is the last run of trained tokens.
PromptAndAnswer part_last_answer(const ExampleView& example);
/// Without its reasoning, and the spaces around it.
std::string_view final_answer(std::string_view text);

}  // namespace pptrain
