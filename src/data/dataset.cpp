#include "pptrain/data/dataset.hpp"

#include <omp.h>

#include <algorithm>

#include "pptrain/core/activity.hpp"
#include "pptrain/core/digest.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/data/steps.hpp"
#include "record_encoder.hpp"
#include "record_reader.hpp"

namespace pptrain {
namespace {

constexpr double tolerated_loss = 0.05;

/// On all cores. Of several bad records, the first is reported.
std::vector<Example> encode_all(const std::vector<Record>& records, const RecordReader& reader,
                                std::vector<RecordEncoder>& encoders) {
  std::vector<Example> examples(records.size());
  std::atomic<size_t> first_bad = records.size();
  std::exception_ptr error;
#pragma omp parallel for schedule(dynamic, 64)
  for (size_t i = 0; i < records.size(); ++i) {
    if (i > first_bad) continue;
    try {
      examples[i] = encoders[omp_get_thread_num()].encode(records[i].json);
      note_progress();
    } catch (...) {
#pragma omp critical
      if (i < first_bad) {
        first_bad = i;
        error = std::current_exception();
      }
    }
  }
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Refusal& refusal) {
    refuse("{}: {}", reader.place_of(records[first_bad]), refusal.what());
  }
  return examples;
}

void add_within_length(const Example& example, int64_t max_length, Examples& examples, FileReport& report) {
  const ExampleView whole{example.tokens, example.labels};
  const int64_t length = std::min(whole.length(), max_length);
  const ExampleView kept{whole.tokens.first(length), whole.labels.first(length)};
  ++report.records;
  report.cut += length < whole.length() ? 1 : 0;
  report.targets += whole.targets();
  report.lost_targets += whole.targets() - kept.targets();
  if (kept.targets() > 0) {
    examples.add(kept);
  } else {
    ++report.without_targets;
  }
}

void check_usable(const FileReport& report, const TrainSettings& settings) {
  const std::string path = report.path.string();
  if (report.records == 0) refuse("{} has no records. Put one JSON object on each line", path);
  if (report.targets == 0) {
    refuse("{}: none of its {} records has a token to train. Chats need an assistant turn, and labels other than -100",
           path, report.records);
  }
  const double lost = static_cast<double>(report.lost_targets) / static_cast<double>(report.targets);
  if (lost == 1 || (lost > tolerated_loss && !settings.cut_freely)) {
    refuse("{}: cutting {} of its {} examples at train.max_length = {} would lose {:.1f}% of the targets. Raise it{}",
           path, report.cut, report.records, settings.max_length, 100 * lost,
           lost == 1 ? "" : ", or accept the loss with train.long_examples = \"cut\"");
  }
}

Examples read_examples(const TrainSettings& settings, std::vector<RecordEncoder>& encoders, FileReport& report) {
  note_progress("reading and tokenizing " + report.path.string());
  RecordReader reader(report.path);
  std::error_code a_pipe;
  const auto size = static_cast<int64_t>(fs::file_size(report.path, a_pipe));
  ProgressBar bar("Tokenizing", size);
  Examples examples;
  for (auto records = reader.next_records(); !records.empty(); records = reader.next_records()) {
    for (const Example& example : encode_all(records, reader, encoders)) {
      add_within_length(example, settings.max_length, examples, report);
    }
    if (!a_pipe) bar.update(reader.bytes_read(), fmt::format("{} records", report.records));
  }
  check_usable(report, settings);
  return examples;
}

std::vector<bool> choose_held_out(const DataSource& source, int64_t count, RandomKey key) {
  std::vector<bool> held_out(count);
  if (source.eval_fraction == 0) return held_out;
  const int64_t wanted = std::max<int64_t>(1, std::llround(source.eval_fraction * static_cast<double>(count)));
  if (wanted >= count) {
    refuse("{}: data.eval_fraction leaves none of its {} examples to train on. Lower it", source.path.string(), count);
  }
  const std::vector<int64_t> order = shuffled_order(count, key);
  for (int64_t i = 0; i < wanted; ++i) held_out[order[i]] = true;
  return held_out;
}

std::string digest_of(const Examples& examples) {
  Digest digest;
  for (int64_t i = 0; i < examples.size(); ++i) {
    const ExampleView example = examples[i];
    digest.add_number(example.length()).add(std::as_bytes(example.tokens)).add(std::as_bytes(example.labels));
  }
  return digest.hex();
}

void append(ExampleView example, Examples& examples) {
  example.id = examples.size();
  examples.add(example);
}

}  // namespace

Dataset load_dataset(const Config& config, ModelFiles& model, int vocabulary) {
  const LazyTokenizer tokenizer =
      std::async(std::launch::deferred, [&] { return std::make_unique<const Tokenizer>(model); }).share();
  std::vector<RecordEncoder> encoders;
  while (std::ssize(encoders) < omp_get_max_threads()) encoders.emplace_back(tokenizer, vocabulary);

  Dataset dataset;
  const auto read = [&](const DataSource& source) {
    return read_examples(config.train, encoders, dataset.files.emplace_back(FileReport{source.path}));
  };
  for (const DataSource& source : config.data) {
    const Examples examples = read(source);
    const std::string table = fmt::format("data.{}", &source - config.data.data());
    dataset.identity[table] = digest_of(examples);
    dataset.identity[table + ".eval_fraction"] = fmt::format("{}", source.eval_fraction);
    const auto held_out = choose_held_out(source, examples.size(), random_key(config.train.seed, "held out"));
    for (int64_t i = 0; i < examples.size(); ++i) append(examples[i], held_out[i] ? dataset.eval : dataset.train);
  }
  for (const DataSource& source : config.eval_data) {
    const Examples examples = read(source);
    dataset.identity[fmt::format("eval_data.{}", &source - config.eval_data.data())] = digest_of(examples);
    for (int64_t i = 0; i < examples.size(); ++i) append(examples[i], dataset.eval);
  }
  return dataset;
}

std::string Dataset::summary() const {
  const auto describe = [](const Examples& examples) {
    return fmt::format("{} examples, {} tokens, {} targets, longest {}", examples.size(), examples.tokens.size(),
                       examples.targets(), examples.longest());
  };
  std::string text = "Training data: " + describe(train);
  if (eval.size() > 0) text += "\nEvaluation data: " + describe(eval);
  for (const FileReport& file : files) {
    if (file.cut > 0) {
      text += fmt::format("\n{}: {} of {} examples cut at train.max_length, losing {} targets", file.path.string(),
                          file.cut, file.records, file.lost_targets);
    }
    if (file.without_targets > 0) {
      text += fmt::format("\n{}: {} of {} examples left out, because they have no targets", file.path.string(),
                          file.without_targets, file.records);
    }
  }
  return text;
}

}  // namespace pptrain
