#pragma once

#include <memory>

#include "byte_stream.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/config/data_source.hpp"
#include "pptrain/text/python.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

inline constexpr size_t largest_record = 64 * mebibyte;

struct Record {
  enum class Kind : uint8_t { json, text, fault };

  Kind kind = Kind::json;
  std::string body;    ///< JSON, a passage of a text file, or what is wrong with the record
  int64_t number = 0;  ///< in its file, from 1
  int64_t line = 0;
  Passage passage{};
  size_t file = 0;  ///< among the files of its set

  /// "record 7 (line 9)"
  std::string place() const;
};

/// Streams the records of one file. What spoils one record is its fault; what spoils the rest is refused.
class RecordReader {
 public:
  RecordReader() = default;
  RecordReader(const RecordReader&) = delete;
  RecordReader& operator=(const RecordReader&) = delete;
  virtual ~RecordReader() = default;

  virtual std::optional<Record> next() = 0;
  virtual int64_t bytes_read() const = 0;
  /// "JSON Lines" and the like.
  virtual std::string type_name() const = 0;
};

/// Without a data.file_type, the file's name and first bytes decide.
std::unique_ptr<RecordReader> open_records(const fs::path& path, const DataSource& source, PythonPool& pythons);

std::unique_ptr<RecordReader> open_json(ByteStream stream);
std::unique_ptr<RecordReader> open_text(ByteStream stream);
std::unique_ptr<RecordReader> open_table(ByteStream stream, FileType type, bool legacy, PythonPool& pythons);

[[noreturn]] void refuse_record(const fs::path& path, const Record& record, std::string_view fault);

}  // namespace pptrain
