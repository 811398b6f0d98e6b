#include "set_tokenizer.hpp"

#include <omp.h>

#include "data_files.hpp"
#include "length_fitter.hpp"
#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/first_failure.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/text/unicode.hpp"
#include "slice.hpp"

namespace pptrain {
namespace {

/// What a thread takes at a time.
using RecordGroup = std::vector<Record>;
constexpr size_t group_bytes = 64 * kibibyte;
constexpr size_t group_records = 256;
constexpr size_t round_bytes_a_thread = 2 * mebibyte;
constexpr size_t most_unused_fields = 100;

/// More than this rank's share of the cores: the other ranks only wait for it.
int tokenizing_threads() {
  if (environment("OMP_NUM_THREADS")) return omp_get_max_threads();
  return std::clamp(core_quota().value_or(INT32_MAX), 1, omp_get_num_procs());
}

/// The records of several files, one file after another.
class RecordStream {
 public:
  RecordStream(const std::vector<fs::path>& files, const EncoderSetup& setup, SetReport& report)
      : files_(files), setup_(setup), report_(report), wanted_(sliced_records(files, setup.source, setup.pythons)) {}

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
    for (; file_ < files_.size() && records_before_ + last_number_ <= wanted_.end; ++file_) {
      if (!reader_) {
        reader_ = open_records(files_[file_], setup_.source, setup_.pythons);
        ++report_.file_types[reader_->type_name()];
      }
      for (; auto record = reader_->next(); note_progress()) {
        last_number_ = record->number;
        const int64_t place = records_before_ + record->number - 1;
        if (place >= wanted_.end) return std::nullopt;
        if (place < wanted_.begin) continue;
        record->file = file_;
        return record;
      }
      records_before_ += std::exchange(last_number_, 0);
      bytes_before_ += std::exchange(reader_, nullptr)->bytes_read();
    }
    return std::nullopt;
  }

  const std::vector<fs::path>& files_;
  const EncoderSetup& setup_;
  SetReport& report_;
  RecordRange wanted_;
  int64_t records_before_ = 0;  ///< in the files before this one
  int64_t last_number_ = 0;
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
    for (const std::string& name : encoded.unused.unread) note_unused(name);
    for (const std::string& name : encoded.unused.left_to_template) {
      if (!encoded.is_chat || !template_mentions(name)) note_unused(name);
    }
    if (encoded.is_chat && report_.chats == 0) {
      const Fields arguments = Fields::parse(setup_.source.template_arguments);
      for (const auto& [name, value] : arguments.items()) {
        if (!template_mentions(name)) note_unused("template_arguments." + name);
      }
    }
    report_.chats += encoded.is_chat ? 1 : 0;
    const LongExamples policy = setup_.source.long_examples.value_or(
        record.kind == Record::Kind::text ? LongExamples::split : LongExamples::cut);
    if (policy != LongExamples::split) return fitter_.begin(policy, {});
    // An answer would lose its question.
    if (!encoded.is_document) return fitter_.begin(LongExamples::cut, {});
    fitter_.begin(policy, setup_.tokenizer.get()->document_start());
  }

  void note_unused(const std::string& name) {
    if (report_.unused_fields.size() < most_unused_fields) report_.unused_fields.insert(name);
  }

  bool template_mentions(const std::string& field) {
    if (!template_text_) template_text_ = setup_.template_text();
    return template_text_->find(field.substr(field.find('.') + 1)) != std::string::npos;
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
  std::optional<std::string> template_text_;
};

}  // namespace

SetReport tokenize_set(const std::vector<fs::path>& files, const EncoderSetup& setup, int64_t max_length,
                       ExampleWriter& writer) {
  std::vector<RecordEncoder> encoders;
  for (int left = tokenizing_threads(); left > 0; --left) encoders.emplace_back(setup);
  SetReport report;
  RecordStream stream(files, setup, report);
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
