#include "pptrain/generate/sample.hpp"

#include <iostream>
#include <utility>

#include "answer_text.hpp"
#include "answering.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/data/prompts.hpp"
#include "pptrain/runtime/stored_adapter.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

std::vector<int32_t> tokens_of(const Question& question, const AnswerText& text, const Config& config) {
  for (const std::string& part : {question.prompt, question.system.value_or("")}) {
    if (!is_utf8(part)) refuse("the prompt is not UTF-8. Set the terminal to that");
  }
  const Tokenizer& tokenizer = text.tokenizer();
  if (!text.templates().usual) {
    if (question.system) refuse("--system needs a chat template, and no --raw");
    return tokenizer.encode_document(question.prompt, {}, {true, false}).ids;
  }
  ChatJson turns = ChatJson::array();
  if (question.system) turns.push_back(chat_message("system", *question.system));
  turns.push_back(chat_message("user", question.prompt));
  const RenderedChat open = ChatRenderer(tokenizer, text.templates(), today(), config.data.front().template_arguments)
                                .render(std::array{chat_request(turns, nullptr, ChatEnd::start_of_answer)})[0];
  if (!open.fault.empty()) refuse("{}", open.fault);
  return tokenizer.encode(open.text).ids;
}

/// The model with its adapter, for prompts that rank 0 finds.
class Sampler {
 public:
  Sampler(World& world, const Config& given, const AdapterChoice& adapter, bool as_chat)
      : world_(world), stored_(given, world, adapter), model_(world, stored_.config()), applied_(adapter.applied) {
    if (world.is_root()) prompts.stop_tokens = text.emplace(model_.files(), adapter.folder, given, as_chat).stops();
  }

  GeneratingModel load(const GenerationSettings& settings) {
    if (world_.is_root() && std::ranges::max(prompts.tokens) >= vocabulary())
      refuse("the tokenizer has more tokens than the model. Check that they belong together");
    prompts.broadcast(world_);
    stored_.load(model_, with_cache(model_.request({}), prompts, settings));
    model_.starting_adapter().write_to(model_.exchange());
    return generating(model_, applied_);
  }
  int vocabulary() const { return model_.setup().spec.vocabulary; }

  std::optional<AnswerText> text;  ///< on rank 0
  Prompts prompts;

 private:
  World& world_;
  StoredAdapter stored_;
  LoadedModel model_;
  bool applied_;
};

}  // namespace

void sample_text(World& world, const Config& config, const AdapterChoice& adapter, const Question& question,
                 const GenerationSettings& settings) {
  Sampler sampler(world, config, adapter, !question.raw);
  world.guard([&] {
    std::optional<AnswerPrinter> printer;
    if (const auto& text = sampler.text) {
      const std::vector<int32_t> tokens = tokens_of(question, *text, config);
      if (tokens.empty()) refuse("--prompt is empty. Give some text");
      sampler.prompts.add(tokens);
      printer.emplace(text->tokenizer(), AnswerText::context_of(tokens, text->templates().usual.has_value()),
                      std::cout);
    }
    generate(world, sampler.load(settings), sampler.prompts, settings,
             {[&](int64_t /*prompt*/, const Answer& /*answer*/) { printer->finish(); },
              [&](int64_t /*prompt*/, int32_t token) { printer->extend(token); }});
  });
}

void sample_records(World& world, const Config& config, const AdapterChoice& adapter, const fs::path& file,
                    const GenerationSettings& settings) {
  Sampler sampler(world, config, adapter, true);
  const auto& text = sampler.text;
  world.guard([&] {
    std::vector<PromptRecord> records;
    if (text) {
      const auto tokenizer = [&]() -> const Tokenizer& { return text->tokenizer(); };
      records = read_prompts(file, config.data.front(), {tokenizer, text->templates(), sampler.vocabulary()});
    }
    for (PromptRecord& record : records) sampler.prompts.add(std::exchange(record.tokens, {}));
    answer_all(world, sampler.load(settings), sampler.prompts, settings, [&](int64_t index, const Answer& answer) {
      const PromptRecord& record = records[index];
      const auto context = AnswerText::context_of(sampler.prompts[index], record.form == PromptForm::chat);
      ChatJson added;
      added["output"] = text->spell(context, answer.tokens);
      if (record.form == PromptForm::ids) added["output_ids"] = answer.tokens;
      if (!(std::cout << record.with(added) << std::endl)) fail("cannot write to standard output");
    });
  });
}

}  // namespace pptrain
