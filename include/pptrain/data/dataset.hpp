#pragma once

#include <future>
#include <set>

#include "pptrain/config/config.hpp"
#include "pptrain/data/steps.hpp"
#include "pptrain/data/stored_examples.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

/// Read by the first thread that needs it, since records of ids need none.
using LazyTokenizer = std::shared_future<std::unique_ptr<const Tokenizer>>;

/// In the identity of every run whose data is read by the current rules. It only chooses a refusal's advice.
inline constexpr const char* current_reading_key = "data read by the field rules";

/// After a table's name, the key of its OWNER/NAME@COMMIT in the identity. It may change while the examples stay.
inline constexpr const char* hub_commit_suffix = "'s commit on the Hub";
using DataIdentity = std::map<std::string, std::string>;

/// What became of the records of one set.
struct SetReport {
  using Counts = std::map<std::string, int64_t, std::less<>>;

  Counts file_types;
  Counts forms;
  int64_t records = 0;
  int64_t chats = 0;
  int64_t pairs = 0;
  int64_t cut = 0;  ///< these three at train.max_length
  int64_t dropped = 0;
  int64_t split = 0;
  int64_t without_targets = 0;  ///< and so left out
  int64_t skipped = 0;          ///< for being bad
  int64_t longest = 0;          ///< these two before cutting
  int64_t targets = 0;
  int64_t lost_targets = 0;
  size_t first_skipped_file = 0;
  std::string first_skipped;  ///< its place in that file, and its fault
  std::set<std::string> unused_fields;
};

/// One [[data]] or [[eval_data]] table.
struct NamedSet {
  std::string table;  ///< "data.0"
  std::string name;   ///< no other set has it
  DataSource source;  ///< with what it inherits
  std::vector<fs::path> files;
  std::vector<fs::path> left_out;  ///< the other files of its folder
  SetReport report;
  bool from_cache = false;
  std::optional<std::string> own_template;
  WeightedRange train;  ///< its examples in Dataset::train
  WeightedRange eval;   ///< and in Dataset::eval

  bool is_trained() const { return table.starts_with("data."); }
};

/// Every example of a job, in file order. Each has at least one target.
struct Dataset {
  StoredExamples train;
  StoredExamples eval;
  std::vector<NamedSet> sets;
  /// By table, as in "data.0": what a resumed run must find unchanged. Checkpoints store it, so the same examples must
  /// give the same text in every later version.
  DataIdentity identity;
  /// What a chat template was told is today's date, if it asks.
  std::optional<std::string> template_date;
  LazyTokenizer tokenizer;

  /// Then every example is a preference pair.
  bool has_pairs() const { return sets.front().report.pairs > 0; }
  std::vector<WeightedRange> mixture() const;
  /// The training set whose chat template and its settings stand for the job: the first with chats, or else the first
  /// that names a template, or else the first.
  const NamedSet& leading_set() const;
  /// That set's template, unless it is the model's own.
  std::optional<std::string> own_template() const { return leading_set().own_template; }
};

/// An evaluation alone may also measure the loss on the training files.
enum class DataUse : uint8_t { training, evaluation };

/// One table with reading = "legacy" decides for all.
bool reads_legacy(const Config& config);
/// Of all the job's files. None if one is a pipe, which can be read only once. Refuses one that is
/// missing, or not yet downloaded.
std::optional<int64_t> data_bytes(const Config& config);
/// Downloads what the job reads of its data sets on the Hub, and returns their folders.
std::vector<fs::path> fetch_data(const Config& config, const DataIdentity& stored);
/// `model` must outlive the result.
/// Templates are told `first_date` instead of today's, so that a run can be resumed on another day. Data sets on
/// the Hub keep the commits in `stored`.
Dataset load_dataset(const Config& config, ModelFiles& model, int vocabulary,
                     const std::optional<std::string>& first_date = {}, DataUse use = DataUse::training,
                     const DataIdentity& stored = {});

}  // namespace pptrain
