#include <sstream>

#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/text/python.hpp"
#include "pptrain/text/unicode.hpp"
#include "python_sources.hpp"
#include "record_reader.hpp"

namespace pptrain {
namespace {

const std::string& python_for_table(FileType type) {
  if (type == FileType::csv) {
    static const std::string python = find_python("csv", "a CSV file");
    return python;
  }
  static const std::string python = find_python("pyarrow", "a Parquet file");
  return python;
}

/// Python's libraries read the file. table_helper.py describes what it answers.
class TableReader final : public RecordReader {
 public:
  TableReader(const fs::path& path, FileType type)
      : path_(path),
        is_csv_(type == FileType::csv),
        size_(static_cast<double>(fs::file_size(path))),
        helper_(python_for_table(type), table_helper_source, "reads " + printable(path.string()),
                {is_csv_ ? "csv" : "parquet", path}) {}

  std::optional<Record> next() override {
    Record record{Record::Kind::json, {}, ++records_};
    if (!(rows_ >> record.line)) {
      fetch_rows();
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
  std::string type_name() const override { return is_csv_ ? "CSV" : "Parquet"; }

 private:
  void fetch_rows() {
    std::string answer = helper_.ask("");
    if (answer.starts_with('!')) refuse("{}: {}", printable(path_.string()), printable(answer.substr(1)));
    rows_ = std::istringstream(std::move(answer));
    rows_ >> share_read_;
  }

  fs::path path_;
  bool is_csv_;
  double size_;
  PythonHelper helper_;
  std::istringstream rows_;
  double share_read_ = 0;
  int64_t records_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> open_table(const fs::path& path, FileType type) {
  if (!fs::is_regular_file(path)) refuse("{} is a pipe. Give CSV and Parquet as files", printable(path.string()));
  return std::make_unique<TableReader>(path, type);
}

}  // namespace pptrain
