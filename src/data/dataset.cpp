#include "pptrain/data/dataset.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "pptrain/base/error.hpp"
#include "pptrain/hub/hub_dataset.hpp"
#include "pptrain/text/chat.hpp"
#include "pptrain/text/chatml.hpp"
#include "pptrain/text/unicode.hpp"
#include "prepared_set.hpp"
#include "slice.hpp"
#include "source_files.hpp"

namespace pptrain {
namespace {

constexpr double tolerated_loss = 0.05;

void check_losses(const NamedSet& set, const TrainSettings& settings) {
  const SetReport& report = set.report;
  const double lost = static_cast<double>(report.lost_targets) / static_cast<double>(report.targets);
  const bool chosen = settings.cut_freely || set.source.long_examples == LongExamples::cut || report.cut == 0;
  if (lost < 1 && (lost <= tolerated_loss || chosen)) return;
  const bool can_split = report.forms.contains("text") && set.source.long_examples != LongExamples::split;
  refuse("{}: {} {} of its {} examples at train.max_length = {} would lose {:.1f}% of the targets. Raise it{}{}",
         set.source.path.string(), report.cut > 0 ? "cutting" : "dropping", report.cut + report.dropped, report.records,
         settings.max_length, 100 * lost,
         can_split ? ", or train on all of it with data.long_examples = \"split\"" : "",
         lost == 1 ? "" : ", or accept the loss with train.long_examples = \"cut\"");
}

void check_usable(const NamedSet& set, const TrainSettings& settings) {
  const std::string path = set.source.path.string();
  const SetReport& report = set.report;
  if (report.records == 0) refuse("{} has no records. Check data.path and data.split", path);
  if (report.skipped == report.records) {
    refuse("{}: all of its {} records are bad. The first is {}, {}", path, report.records,
           printable(set.files[report.first_skipped_file].string()), report.first_skipped);
  }
  if (report.targets == 0) {
    refuse("{}: none of its {} records has a token to train. Chats need an assistant turn, and labels other than -100",
           path, report.records);
  }
  check_losses(set, settings);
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

std::string commit_key(std::string_view tables, std::ptrdiff_t index) {
  return fmt::format("{}.{}{}", tables, index, hub_commit_suffix);
}

HubAccess pinned_by(const DataIdentity& stored, const std::string& key) {
  return {stored.contains(key) ? stored.at(key) : ""};
}

/// All of them before any is tokenized, so that a wrong path in the last table costs no time.
void list_sets(const Config& config, const DataIdentity& stored, Dataset& dataset) {
  const bool legacy = reads_legacy(config);
  std::vector<NamedSet>& sets = dataset.sets;
  for (const auto& [table, sources] : {std::pair("data", &config.data), std::pair("eval_data", &config.eval_data)}) {
    for (const DataSource& source : *sources) {
      NamedSet set;
      set.table = fmt::format("{}.{}", table, &source - sources->data());
      const fs::path last = source.path.has_filename() ? source.path.filename() : source.path.parent_path().filename();
      set.name = printable(source.name.empty() ? last.string() : source.name);
      while (std::ranges::count(sets, set.name, &NamedSet::name) > 0) set.name += " (" + set.table + ")";
      set.source = source;
      set.source.legacy = legacy;
      const std::string key = commit_key(table, &source - sources->data());
      SourceFiles files = list_data_files(set.source, set.is_trained(), pinned_by(stored, key));
      if (!files.commit.empty()) dataset.identity[key] = files.commit;
      set.files = std::move(files.read);
      set.left_out = std::move(files.left_out);
      if (const auto& name = source.chat_template; name && name != "model")
        set.own_template = name == chatml_name ? chatml_template(*dataset.tokenizer.get()) : read_chat_template(*name);
      sets.push_back(std::move(set));
    }
  }
}

void check_held_apart(const std::vector<NamedSet>& sets) {
  std::multimap<std::pair<dev_t, ino_t>, const NamedSet*> trained;
  for (const NamedSet& set : sets) {
    for (const fs::path& file : set.files) {
      struct stat status {};
      if (stat(file.c_str(), &status) != 0) continue;  // told when it is opened
      const std::pair place(status.st_dev, status.st_ino);
      if (set.is_trained()) {
        trained.emplace(place, &set);
        continue;
      }
      for (auto [entry, end] = trained.equal_range(place); entry != end; ++entry) {
        const NamedSet& other = *entry->second;
        if (slices_are_apart(set.source, other.source) && set.files == other.files) continue;
        refuse(
            "{} is both trained, by {}, and evaluated, by {}, so its loss would say nothing of new data. Evaluate "
            "other "
            "files, or hold out a share with data.eval_fraction",
            printable(file.string()), other.table, set.table);
      }
    }
  }
}

/// A loss means something only if the evaluated chats are written as the trained ones are.
void inherit_template(const NamedSet& leader, const Config& config, NamedSet& set) {
  const auto lacks = [&](const char* key) { return !config.given.contains(fmt::format("{}.{}", set.table, key)); };
  DataSource& source = set.source;
  if (lacks("chat_template")) {
    source.chat_template = leader.source.chat_template;
    set.own_template = leader.own_template;
  }
  if (lacks("as_chat")) source.as_chat = leader.source.as_chat;
  if (lacks("system_turn")) source.merge_system = leader.source.merge_system;
  if (lacks("reasoning")) source.reasoning = leader.source.reasoning;
  if (source.template_arguments == "{}") source.template_arguments = leader.source.template_arguments;
}

/// Only one template can be saved with the adapter, so two must be the user's choice.
void check_one_template(const NamedSet& leader, const NamedSet& set, const EncoderSetup& setup) {
  if (set.report.chats == 0 || leader.source.chat_template.has_value() == set.source.chat_template.has_value()) return;
  const auto& models = setup.tokenizer.get()->settings().templates.usual;
  if ((leader.own_template ? leader.own_template : models) == setup.templates().usual) return;
  const bool leader_names = leader.source.chat_template.has_value();
  refuse(
      R"({} names a chat template and {} does not, so the model would learn two. Name it in both, or set {}.chat_template = "model")",
      (leader_names ? leader : set).table, (leader_names ? set : leader).table, (leader_names ? set : leader).table);
}

void add_examples(NamedSet& set, PreparedSet prepared, uint64_t seed, Dataset& dataset) {
  const bool trained = set.is_trained();
  dataset.identity[set.table] = prepared.digest;
  if (trained) {
    dataset.identity[set.table + ".eval_fraction"] = fmt::format("{}", set.source.eval_fraction);
    if (set.source.weight != 1) dataset.identity[set.table + ".weight"] = fmt::format("{}", set.source.weight);
  }
  set.train = {dataset.train.size(), 0, set.source.weight};
  set.eval = {dataset.eval.size()};
  for (const bool held_out : choose_held_out(set.source, std::ssize(prepared.places), random_key(seed, "held out"))) {
    (trained && !held_out ? dataset.train : dataset.eval).add(prepared.file, prepared.places.front());
    prepared.places.pop_front();
  }
  set.train.end = dataset.train.size();
  set.eval.end = dataset.eval.size();
}

}  // namespace

bool reads_legacy(const Config& config) {
  return std::ranges::any_of(config.data, &DataSource::legacy) ||
         std::ranges::any_of(config.eval_data, &DataSource::legacy);
}

std::optional<int64_t> data_bytes(const Config& config) {
  std::vector<fs::path> files;
  for (const auto* tables : {&config.data, &config.eval_data}) {
    for (const DataSource& source : *tables) {
      const bool on_hub = parse_dataset_address(source.path).has_value();
      try {
        std::ranges::copy(list_data_files(source, tables == &config.data, {.offline = true}).read,
                          std::back_inserter(files));
      } catch (const Refusal&) {
        if (!on_hub) throw;
        refuse("{} is not in the cache, or cannot be read. `pptrain data` downloads and checks it",
               source.path.string());
      }
    }
  }
  return total_size(files);
}

std::vector<fs::path> fetch_data(const Config& config, const DataIdentity& stored) {
  std::vector<fs::path> folders;
  for (const auto& [table, sources] : {std::pair("data", &config.data), std::pair("eval_data", &config.eval_data)}) {
    for (const DataSource& source : *sources) {
      if (!parse_dataset_address(source.path)) continue;
      const HubAccess access = pinned_by(stored, commit_key(table, &source - sources->data()));
      const fs::path folder = list_data_files(source, sources == &config.data, access).folder;
      if (std::ranges::count(folders, folder) == 0) folders.push_back(folder);
    }
  }
  return folders;
}

Dataset load_dataset(const Config& config, ModelFiles& model, int vocabulary,
                     const std::optional<std::string>& first_date, DataUse use, const DataIdentity& stored) {
  Dataset dataset;
  dataset.tokenizer = std::async(std::launch::deferred, [&model] { return std::make_unique<const Tokenizer>(model); });
  list_sets(config, stored, dataset);
  const bool legacy = reads_legacy(config);
  if (!legacy) {
    if (use == DataUse::training) check_held_apart(dataset.sets);
    dataset.identity[current_reading_key] = "yes";
  }
  PythonPool pythons;
  const std::string date = first_date.value_or(today());
  for (NamedSet& set : dataset.sets) {
    if (!set.is_trained() && !legacy) inherit_template(dataset.leading_set(), config, set);
    const EncoderSetup setup{set.source, dataset.tokenizer, vocabulary, set.own_template, date, pythons};
    PreparedSet prepared = prepare_set(set, config, model, setup);
    set.report = prepared.report;
    set.from_cache = prepared.from_cache;
    if (prepared.used_date) dataset.template_date = date;
    check_usable(set, config.train);
    if (set.is_trained() && !legacy) check_one_template(dataset.leading_set(), set, setup);
    if (set.report.pairs != (dataset.has_pairs() ? set.report.records - set.report.skipped : 0)) {
      refuse("{}: the job mixes preference pairs with other records. Train on one kind at a time",
             set.source.path.string());
    }
    add_examples(set, std::move(prepared), config.train.seed, dataset);
  }
  return dataset;
}

std::vector<WeightedRange> Dataset::mixture() const {
  std::vector<WeightedRange> ranges;
  for (const NamedSet& set : sets) {
    if (set.train.end > set.train.begin) ranges.push_back(set.train);
  }
  return ranges;
}

const NamedSet& Dataset::leading_set() const {
  return *std::ranges::max_element(sets, {}, [](const NamedSet& set) {
    return !set.is_trained() ? 0 : set.report.chats > 0 ? 3 : set.own_template ? 2 : 1;
  });
}

}  // namespace pptrain
