#pragma once

#include <fstream>
#include <vector>

#include "pptrain/core/files.hpp"

namespace pptrain {

struct Record {
  std::string json;
  int64_t number = 0;  ///< from 1
  int64_t line = 0;
};

/// Streams the records of a JSON Lines file, without its blank lines.
class RecordReader {
 public:
  explicit RecordReader(fs::path path);

  /// A few megabytes of records; none at the end.
  std::vector<Record> next_records();
  int64_t bytes_read() const { return bytes_read_; }
  /// "train.jsonl, record 7"
  std::string place_of(const Record& record) const;

 private:
  bool read_line(Record& record);

  fs::path path_;
  std::ifstream stream_;
  int64_t lines_ = 0;
  int64_t records_ = 0;
  int64_t bytes_read_ = 0;
};

}  // namespace pptrain
