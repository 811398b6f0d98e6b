#include <boost/algorithm/hex.hpp>
#include <sstream>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/text/python.hpp"
#include "pptrain/text/unicode.hpp"
#include "python_sources.hpp"
#include "record_reader.hpp"
#include "token_cache.hpp"

namespace pptrain {
namespace {

const std::string& python_for_table(FileType type) {
  if (type == FileType::csv) {
    static const std::string python = find_python("csv", "a CSV file");
    return python;
  }
  static const std::string python = find_python("pyarrow", "a Parquet or Arrow file");
  return python;
}

const char* table_name(FileType type) {
  return type == FileType::csv ? "CSV" : type == FileType::arrow ? "Arrow" : "Parquet";
}

const fs::path& copied(ByteStream& stream, const fs::path& to) {
  File copy(to, File::Mode::append);
  do {
    copy.write(stream.window());
    stream.consume(stream.window().size());
    note_progress();
  } while (stream.grow());
  return to;
}

/// Python's libraries read the file. table_helper.py describes what it answers.
class TableReader final : public RecordReader {
 public:
  TableReader(ByteStream stream, FileType type, bool legacy, PythonPool& pythons)
      : path_(stream.path()),
        name_(table_name(type)),
        helper_(pythons.lend(python_for_table(type), table_helper_source, "reads " + name_)) {
    // Python must be able to seek. The copy's name goes once Python has opened it.
    TokenCache scratch = TokenCache::scratch();
    const bool is_plain = fs::is_regular_file(path_) && !stream.file().is_compressed();
    const fs::path file = is_plain ? path_ : copied(stream, scratch.start_draft());
    size_ = static_cast<double>(is_plain ? fs::file_size(path_) : stream.file().position());
    fetch_rows(fmt::format("{} {:d} {}", name_, legacy, boost::algorithm::hex(file.string())));
  }

  std::optional<Record> next() override {
    Record record{Record::Kind::json, {}, ++records_};
    if (!(rows_ >> record.line)) {
      fetch_rows("");
      if (!(rows_ >> record.line)) return std::nullopt;
    }
    std::getline(rows_.ignore(), record.body, '\t');
    if (record.body.size() > largest_record) {
      refuse_record(path_, record, fmt::format("it is longer than {}. Split it", format_bytes(largest_record)));
    }
    if (record.body.starts_with('!')) {
      record.kind = Record::Kind::fault;
      record.body.erase(0, 1);
    }
    return record;
  }

  int64_t bytes_read() const override { return static_cast<int64_t>(share_read_ * size_); }
  std::string type_name() const override { return name_; }

 private:
  void fetch_rows(std::string_view question) {
    std::string answer = helper_->ask(question);
    if (answer.starts_with('!')) refuse("{}: {}", printable(path_.string()), printable(answer.substr(1)));
    rows_ = std::istringstream(std::move(answer));
    rows_ >> share_read_;
  }

  fs::path path_;
  std::string name_;
  double size_ = 0;
  std::shared_ptr<PythonHelper> helper_;
  std::istringstream rows_;
  double share_read_ = 0;
  int64_t records_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> open_table(ByteStream stream, FileType type, bool legacy, PythonPool& pythons) {
  return std::make_unique<TableReader>(std::move(stream), type, legacy, pythons);
}

}  // namespace pptrain
