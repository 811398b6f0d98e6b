#include "pptrain/generate/exact_match.hpp"

#include "answer_text.hpp"
#include "answering.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/data/prompts.hpp"

namespace pptrain {
namespace {

struct MatchCount {
  int64_t matches = 0;
  int64_t answers = 0;

  void add(bool is_match) { *this = {matches + (is_match ? 1 : 0), answers + 1}; }
  double share() const { return static_cast<double>(matches) / static_cast<double>(answers); }
};

bool is_same_answer(const ChatJson& one, const ChatJson& other) {
  if (!one.is_string()) return one == other;
  return final_answer(one.get_ref<const std::string&>()) == final_answer(other.get_ref<const std::string&>());
}

}  // namespace

ExactMatch::ExactMatch(const World& world, const Config& config, const AdapterChoice& adapter, LoadedModel& model,
                       const Dataset& dataset, const ExactMatchSettings& settings)
    : world_(world),
      model_(model),
      with_adapter_(adapter.applied),
      answers_file_(settings.answers_file.value_or(config.output_dir /
                                                   (adapter.applied ? "answers.jsonl" : "answers-no-adapter.jsonl"))),
      settings_{.most_sequences = settings.most_sequences} {
  if (world.is_root()) {
    text_ = std::make_unique<const AnswerText>(model.files(), adapter.folder, config);
    prompts_.stop_tokens = text_->stops();
    for (const NamedSet& set : dataset.sets) add_set(dataset, set, config.train.max_length);
    if (references_.empty()) {
      refuse(
          R"(--generate found no evaluation example with a prompt and a whole answer. Raw text has none. Set data.train_on = "assistant", or raise train.max_length)");
    }
    for (const NamedSet& set : dataset.sets) {
      std::error_code missing;
      if (std::ranges::any_of(set.files,
                              [&](const fs::path& file) { return fs::equivalent(file, answers_file_, missing); }))
        refuse("the answers would replace {}, which {} reads. Name another file with --answers", answers_file_.string(),
               set.table);
    }
    if (answers_file_.has_parent_path()) make_folder(answers_file_.parent_path());
    const File writable(answers_file_, File::Mode::append);  // or it is told now, before the model loads
  }
  settings_.most_tokens = settings.most_tokens.value_or(settings_.most_tokens);
  world.broadcast(settings_.most_tokens);
  prompts_.broadcast(world);
}

ExactMatch::~ExactMatch() = default;

void ExactMatch::add_set(const Dataset& dataset, const NamedSet& set, int64_t max_length) {
  int64_t left_out = 0;
  for (int64_t index = set.eval.begin; index < set.eval.end; ++index) {
    const Examples one = dataset.eval.range(index, index + 1);
    const ExampleView example = halves_of(one[0])[0];
    const auto [prompt, trained] = part_last_answer(example);
    const auto stop = std::ranges::find_first_of(trained, text_->stops());
    if (prompt.empty() || (stop == trained.end() && example.length() >= max_length)) {
      ++left_out;
      continue;
    }
    prompts_.add(prompt);
    references_.push_back({&set, {trained.begin(), stop}});
    settings_.most_tokens = std::max(settings_.most_tokens, 2 * std::ssize(trained));
  }
  if (left_out > 0)
    log("{}: {} examples are not answered, since they have no prompt or were cut at train.max_length", set.name,
        left_out);
}

PlanRequest ExactMatch::request(const Workload& workload) const {
  return with_cache(model_.request(workload), prompts_, settings_);
}

Json ExactMatch::run() const {
  std::optional<File> file;
  if (world_.is_root()) file.emplace(answers_file_, File::Mode::replace);
  std::map<std::string, MatchCount> by_set;
  MatchCount of_tests;
  MatchCount held_out;
  answer_all(world_, generating(model_, with_adapter_), prompts_, settings_, [&](int64_t index, const Answer& answer) {
    const Reference& reference = references_[index];
    const auto context = AnswerText::context_of(prompts_[index], false);
    ChatJson row;
    row["set"] = reference.set->name;
    row["prompt"] = text_->spell({}, prompts_[index]);
    row["expected"] = text_->spell(context, reference.answer);
    row["output"] = text_->spell(context, answer.tokens);
    const bool is_match = is_same_answer(row["output"], row["expected"]);
    row["exact_match"] = is_match;
    row["stopped"] = answer.stopped;
    file->write(row.dump() + "\n");
    by_set[reference.set->name].add(is_match);
    (reference.set->is_trained() ? held_out : of_tests).add(is_match);
  });
  if (!file) return {};
  file->sync();
  Json result;
  result["exact_match"] = (of_tests.answers > 0 ? of_tests : held_out).share();
  for (const auto& [name, count] : by_set) {
    result["exact_matches"][name] = count.share();
    log("{}: {} of {} answers match exactly", name, count.matches, count.answers);
  }
  log("The answers are in {}", answers_file_.string());
  return result;
}

}  // namespace pptrain
