#include "byte_stream.hpp"

#include <cstring>

#include "pptrain/core/error.hpp"
#include "pptrain/core/numbers.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

[[noreturn]] void refuse_unreadable(const fs::path& path) {
  const char* reason = std::strerror(errno);
  refuse("cannot read the data file {}: {}. Check data.path", printable(path.string()), reason);
}

}  // namespace

ByteStream::ByteStream(fs::path path) : path_(std::move(path)), stream_(path_, std::ios::binary) {
  if (!stream_) refuse_unreadable(path_);
}

bool ByteStream::grow() {
  if (stream_.eof()) return false;
  constexpr int64_t step = 64 * kibibyte;
  buffer_.erase(0, std::exchange(start_, 0));
  const size_t size = buffer_.size();
  buffer_.resize(size + step);
  if (stream_.read(&buffer_[size], step).bad()) refuse_unreadable(path_);
  buffer_.resize(size + stream_.gcount());
  return stream_.gcount() > 0;
}

void ByteStream::consume(size_t count) {
  const std::string_view used = window().substr(0, count);
  for (size_t at = 0; (at = used.find('\n', at)) != std::string_view::npos; ++at) ++line_;
  start_ += used.size();
  consumed_ += std::ssize(used);
}

bool ByteStream::skip(std::string_view prefix) {
  if (window().size() < prefix.size()) grow();
  if (!window().starts_with(prefix)) return false;
  consume(prefix.size());
  return true;
}

}  // namespace pptrain
