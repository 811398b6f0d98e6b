#include "pptrain/data/report.hpp"

#include <fmt/ranges.h>

#include <bit>

#include "pptrain/base/json.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/text/unicode.hpp"
#include "sample.hpp"

namespace pptrain {
namespace {

std::string totals_of(const StoredExamples& examples, int64_t begin, int64_t end) {
  return fmt::format("{} examples, {} tokens, {} targets", end - begin, examples.tokens_in(begin, end),
                     examples.targets_in(begin, end));
}

std::string notes_on(const NamedSet& set) {
  const SetReport& report = set.report;
  std::string text;
  const auto note = [&](int64_t count, const std::string& what) {
    if (count > 0) text += fmt::format("\n{}: {} of {} {}", set.source.path.string(), count, report.records, what);
  };
  const std::string loss = fmt::format("at train.max_length, losing {} targets", report.lost_targets);
  note(report.cut, "examples cut " + loss);
  note(report.dropped, "examples dropped " + loss);
  note(report.split, "texts split into examples of train.max_length");
  note(report.without_targets, "examples left out, because they have no targets");
  note(report.skipped, fmt::format("records skipped. The first is {}, {}",
                                   printable(set.files[report.first_skipped_file].string()), report.first_skipped));
  return text;
}

std::string listed(const SetReport::Counts& counts) {
  std::vector<std::string> items;
  for (const auto& [name, count] : counts) items.push_back(fmt::format("{} x {}", count, name));
  return fmt::format("{}", fmt::join(items, "; "));
}

std::string reading_of(const Dataset& dataset, const NamedSet& set) {
  std::string text = fmt::format("{}: {}", set.name, listed(set.report.forms));
  if (set.source.legacy) text += ", by the legacy reading, which checks no fields or splits";
  if (!set.report.unused_fields.empty()) {
    text += fmt::format("\n  Fields not used: {}",
                        printable(fmt::format("{:.40}", fmt::join(set.report.unused_fields, ", "))));
  }
  if (!set.left_out.empty()) {
    const size_t shown = std::min<size_t>(set.left_out.size(), 10);
    std::vector<std::string> names(set.left_out.begin(), set.left_out.begin() + static_cast<int64_t>(shown));
    if (shown < set.left_out.size()) names.push_back(fmt::format("and {} more", set.left_out.size() - shown));
    text += fmt::format("\n  Files not read: {}", printable(fmt::format("{}", fmt::join(names, ", "))));
  }
  if (set.report.chats > 0 && set.own_template != dataset.own_template()) {
    text += fmt::format("\n  Its chat template is not that of {}, which is saved with the adapter",
                        dataset.leading_set().name);
  }
  return text + "\n";
}

/// By powers of two, as train.max_length is usually set.
std::string histogram_of(const Dataset& dataset, const NamedSet& set) {
  std::map<int, int64_t> counts;
  const auto count = [&](const StoredExamples& examples, const WeightedRange& range) {
    for (int64_t i = range.begin; i < range.end; ++i) ++counts[std::bit_width<uint64_t>(examples.length_of(i) - 1)];
  };
  count(dataset.train, set.train);
  count(dataset.eval, set.eval);
  const int64_t most = std::ranges::max_element(counts, {}, [](const auto& bin) { return bin.second; })->second;
  std::string text;
  for (int bin = counts.begin()->first; bin <= counts.rbegin()->first; ++bin) {
    const std::string lengths = fmt::format("{}-{}", (1 << bin) / 2 + 1, 1 << bin);
    text +=
        fmt::format("  {:>13} {:>9} {}\n", lengths, counts[bin], std::string(divide_up(40 * counts[bin], most), '#'));
  }
  return text;
}

std::string samples_of(const Dataset& dataset, const NamedSet& set, const SampleStyle& style) {
  const bool trained = set.train.end > set.train.begin;
  const WeightedRange range = trained ? set.train : set.eval;
  const int64_t size = range.end - range.begin;
  const int64_t count = std::min(style.count, size);
  std::string text;
  for (int64_t sample = 0; sample < count; ++sample) {
    const int64_t index = range.begin + sample * size / count;
    const Examples one = (trained ? dataset.train : dataset.eval).range(index, index + 1);
    text += fmt::format("\nExample {} of {}, with its {} targets between ⟦ and ⟧:\n{}\n", index - range.begin + 1,
                        set.name, one.targets(), highlighted(one[0], dataset.tokenizer, style));
  }
  return text;
}

std::string facts_of(const Dataset& dataset, const NamedSet& set) {
  std::string text = fmt::format("{}: {}\n", set.table, set.source.path.string());
  const auto row = [&](std::string_view title, const std::string& value) {
    text += fmt::format("  {:<11}{}\n", title, value);
  };
  const auto commit = dataset.identity.find(set.table + hub_commit_suffix);
  if (commit != dataset.identity.end()) row("Commit", commit->second);
  row("Files", listed(set.report.file_types) + (set.from_cache ? "; tokens from the cache" : ""));
  row("Records", listed(set.report.forms));
  if (set.report.chats > 0) row("Template", set.source.chat_template.value_or("the model's").string());
  if (set.train.end > set.train.begin) row("Training", totals_of(dataset.train, set.train.begin, set.train.end));
  if (set.source.weight != 1) row("Weight", fmt::format("{}", set.source.weight));
  if (set.eval.end > set.eval.begin) row("Evaluation", totals_of(dataset.eval, set.eval.begin, set.eval.end));
  row("Lengths", fmt::format("the longest record has {} tokens; examples by their tokens:", set.report.longest));
  return text + histogram_of(dataset, set);
}

}  // namespace

std::string summarize(const Dataset& dataset) {
  const auto totals = [](const StoredExamples& examples) {
    return fmt::format("{}, longest {}", totals_of(examples, 0, examples.size()), examples.longest());
  };
  std::string text;
  for (const NamedSet& set : dataset.sets) text += reading_of(dataset, set);
  text += dataset.has_pairs() ? "Objective: DPO\n" : "Objective: supervised fine-tuning\n";
  text += "Training data: " + totals(dataset.train);
  if (dataset.eval.size() > 0) text += "\nEvaluation data: " + totals(dataset.eval);
  for (const NamedSet& set : dataset.sets) text += notes_on(set);
  return text;
}

std::string describe(const Dataset& dataset, const SampleStyle& samples) {
  std::string text;
  for (const NamedSet& set : dataset.sets) {
    text += facts_of(dataset, set) + samples_of(dataset, set, samples) + "\n";
  }
  return text + summarize(dataset);
}

std::string json_of(const ExampleView& example, const Tokenizer* tokenizer) {
  const std::string text =
      tokenizer ? ", \"text\": " + Json(tokenizer->decode(example.tokens)).dump(-1, ' ', true) : "";
  std::vector<int32_t> labels(example.labels.begin(), example.labels.end());
  std::ranges::replace(labels, rejected_label, ignored_label);
  return fmt::format("{{\"input_ids\": [{}], \"labels\": [{}]{}}}", fmt::join(example.tokens, ", "),
                     fmt::join(labels, ", "), text);
}

}  // namespace pptrain
