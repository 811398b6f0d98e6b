#include "set_tokenizer.hpp"

#include <omp.h>

#include "data_files.hpp"
#include "length_fitter.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/first_failure.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/system.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

/// What a thread takes at a time.
using RecordGroup = std::vector<Record>;
constexpr size_t group_bytes = 64 * kibibyte;
constexpr size_t group_records = 256;
constexpr size_t round_bytes_a_thread = 2 * mebibyte;

/// More than this rank's share of the cores: the other ranks only wait for it.
int tokenizing_threads() {
  if (environment("OMP_NUM_THREADS")) return omp_get_max_threads();
  return std::clamp(core_quota().value_or(INT32_MAX), 1, omp_get_num_procs());
}

/// The records of several files, one file after another.
class RecordStream {
 public:
  RecordStream(const std::vector<fs::path>& files, std::optional<FileType> type, SetReport& report)
      : files_(files), type_(type), report_(report) {}

  /// None at the end. What stops the reading is thrown by the call after, since an earlier record may be its cause.
  std::vector<RecordGroup> next_groups(size_t bytes) {
    if (stopped_) std::rethrow_exception(stopped_);
    std::vector<RecordGroup> groups;
    try {
      for (size_t taken = 0, in_group = 0; taken < bytes;) {
        auto record = next();
        if (!record) break;
        if (groups.empty() || in_group >= group_bytes || groups.back().size() == group_records) {
          groups.emplace_back();
          in_group = 0;
        }
        in_group += record->body.size();
        taken += record->body.size() + sizeof(Record);
        groups.back().push_back(std::move(*record));
      }
    } catch (const Refusal&) {
      if (groups.empty()) throw;
      stopped_ = std::current_exception();
    }
    return groups;
  }

  int64_t bytes_read() const { return bytes_before_ + (reader_ ? reader_->bytes_read() : 0); }

 private:
  std::optional<Record> next() {
    for (; file_ < files_.size(); ++file_) {
      if (!reader_) {
        reader_ = open_records(files_[file_], type_);
        ++report_.file_types[reader_->type_name()];
      }
      if (auto record = reader_->next()) {
        record->file = file_;
        return record;
      }
      bytes_before_ += std::exchange(reader_, nullptr)->bytes_read();
    }
    return std::nullopt;
  }

  const std::vector<fs::path>& files_;
  std::optional<FileType> type_;
  SetReport& report_;
  size_t file_ = 0;
  std::unique_ptr<RecordReader> reader_;
  int64_t bytes_before_ = 0;
  std::exception_ptr stopped_;
};

std::vector<std::vector<Encoded>> encode_groups(const std::vector<RecordGroup>& groups,
                                                std::vector<RecordEncoder>& encoders, bool skips) {
  std::vector<std::vector<Encoded>> results(groups.size());
  std::atomic<size_t> first_bad = groups.size();  // nothing after it will be looked at
  FirstFailure failure;
#pragma omp parallel for schedule(dynamic) num_threads(std::min(encoders.size(), groups.size()))
  for (size_t i = 0; i < groups.size(); ++i) {
    if (i > first_bad) continue;
    const auto stops = [&](const Encoded& one) { return !one.fault.empty() && !(skips && one.blames_record); };
    failure.attempt([&] {
      results[i] = encoders[omp_get_thread_num()].encode(groups[i]);
      if (std::ranges::any_of(results[i], stops)) first_bad = i;
    });
  }
  failure.rethrow();
  return results;
}

/// Takes the results in file order.
class Collector {
 public:
  Collector(const std::vector<fs::path>& files, const EncoderSetup& setup, int64_t max_length, ExampleWriter& writer,
            SetReport& report)
      : files_(files),
        setup_(setup),
        max_length_(max_length),
        report_(report),
        fitter_(max_length, report, [&writer](const ExampleView& example) { writer.add(example); }) {}

  void take(const Record& record, const Encoded& encoded) {
    const bool starts = record.kind == Record::Kind::fault ? open_file_ != record.file : record.passage.starts;
    if (starts) {
      ++report_.records;
      length_ = 0;
    } else if (open_file_ != record.file) {
      return;  // the rest of a text file that was skipped
    }
    open_file_.reset();
    length_ += std::ssize(encoded.example.tokens);
    if (!encoded.fault.empty()) return reject(record, encoded.fault, encoded.blames_record);
    if (length_ > max_length_ && setup_.source.long_examples == LongExamples::refuse) {
      return reject(record,
                    fmt::format("it has {}{} tokens, and train.max_length is {}. Raise that, or set data.long_examples",
                                record.passage.ends ? "" : "over ", length_, max_length_),
                    true);
    }
    if (starts) begin(record, encoded);
    if (encoded.rejected) return fitter_.add_pair(encoded.example, *encoded.rejected);
    fitter_.add(encoded.example);
    record.passage.ends ? fitter_.end() : void(open_file_ = record.file);
  }

 private:
  void begin(const Record& record, const Encoded& encoded) {
    const auto counted = report_.forms.find(encoded.form);
    ++(counted == report_.forms.end() ? report_.forms[std::string(encoded.form)] : counted->second);
    report_.chats += encoded.is_chat ? 1 : 0;
    const LongExamples policy = setup_.source.long_examples.value_or(
        record.kind == Record::Kind::text ? LongExamples::split : LongExamples::cut);
    if (policy != LongExamples::split) return fitter_.begin(policy, {});
    // An answer would lose its question.
    if (!encoded.is_document) return fitter_.begin(LongExamples::cut, {});
    fitter_.begin(policy, setup_.tokenizer.get()->document_start());
  }

  void reject(const Record& record, const std::string& fault, bool blames_record) {
    if (!blames_record || !setup_.source.skip_bad_records) refuse_record(files_[record.file], record, fault);
    if (report_.skipped++ > 0) return;
    report_.first_skipped_file = record.file;
    report_.first_skipped = record.place() + ": " + printable(fault);
  }

  const std::vector<fs::path>& files_;
  const EncoderSetup& setup_;
  int64_t max_length_;
  SetReport& report_;
  LengthFitter fitter_;
  std::optional<size_t> open_file_;  ///< the text file of which more passages are to come
  int64_t length_ = 0;
};

}  // namespace

SetReport tokenize_set(const std::vector<fs::path>& files, const EncoderSetup& setup, int64_t max_length,
                       ExampleWriter& writer) {
  std::vector<RecordEncoder> encoders;
  for (int left = tokenizing_threads(); left > 0; --left) encoders.emplace_back(setup);
  SetReport report;
  RecordStream stream(files, setup.source.file_type, report);
  Collector collector(files, setup, max_length, writer, report);
  const std::optional<int64_t> size = total_size(files);
  ProgressBar bar("Tokenizing", size.value_or(0));
  while (true) {
    const std::vector<RecordGroup> groups = stream.next_groups(round_bytes_a_thread * encoders.size());
    if (groups.empty()) return report;
    const auto results = encode_groups(groups, encoders, setup.source.skip_bad_records);
    for (size_t group = 0; group < groups.size(); ++group) {
      for (size_t i = 0; i < groups[group].size(); ++i) collector.take(groups[group][i], results[group].at(i));
    }
    if (size) bar.update(stream.bytes_read(), fmt::format("{} records", report.records));
  }
}

}  // namespace pptrain
