#include "record_reader.hpp"

#include <array>
#include <cstring>

#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/numbers.hpp"

namespace pptrain {
namespace {

constexpr int64_t largest_record = 64 * mebibyte;
constexpr int64_t bytes_at_a_time = 2 * mebibyte;
constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";

}  // namespace

RecordReader::RecordReader(fs::path path) : path_(std::move(path)), stream_(path_, std::ios::binary) {
  if (!stream_) refuse("cannot read the data file {}: {}. Check data.path", path_.string(), std::strerror(errno));
  if (fs::is_directory(path_)) refuse("{} is a folder. Set data.path to a JSON Lines file", path_.string());
}

std::string RecordReader::place_of(const Record& record) const {
  const std::string line = record.line == record.number ? "" : fmt::format(" (line {})", record.line);
  return fmt::format("{}, record {}{}", path_.string(), record.number, line);
}

// In pieces, so that a file without line ends is refused before it fills the memory.
bool RecordReader::read_line(Record& record) {
  std::array<char, 16384> piece;
  for (bool unfinished = true; unfinished;) {
    stream_.getline(piece.data(), piece.size());
    if (stream_.bad()) refuse("cannot read the data file {}: {}", path_.string(), std::strerror(errno));
    bytes_read_ += stream_.gcount();
    record.json.append(piece.data(), stream_.gcount() - (stream_.good() ? 1 : 0));
    unfinished = stream_.fail() && !stream_.eof();
    if (unfinished) stream_.clear();
    if (std::ssize(record.json) > largest_record) {
      refuse("{}: it is longer than {}. Put each record on a line of its own", place_of(record),
             format_bytes(largest_record));
    }
  }
  return !stream_.eof() || !record.json.empty();
}

std::vector<Record> RecordReader::next_records() {
  std::vector<Record> records;
  for (const int64_t start = bytes_read_; records.empty() || bytes_read_ - start < bytes_at_a_time;) {
    Record record{{}, records_ + 1, ++lines_};
    if (!read_line(record)) break;
    if (record.json.starts_with(byte_order_mark)) record.json.erase(0, byte_order_mark.size());
    if (record.json.find_first_not_of(" \t\r") == std::string::npos) continue;
    ++records_;
    records.push_back(std::move(record));
  }
  return records;
}

}  // namespace pptrain
