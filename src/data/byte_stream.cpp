#include "byte_stream.hpp"

#include <utility>

namespace pptrain {

ByteStream::ByteStream(fs::path path) : path_(std::move(path)), file_(path_) {}

bool ByteStream::grow() {
  const std::string piece = file_.next();
  if (piece.empty()) return false;
  buffer_.erase(0, std::exchange(start_, 0));
  buffer_ += piece;
  return true;
}

void ByteStream::consume(size_t count) {
  const std::string_view used = window().substr(0, count);
  for (size_t at = 0; (at = used.find('\n', at)) != std::string_view::npos; ++at) ++line_;
  start_ += used.size();
}

bool ByteStream::skip(std::string_view prefix) {
  if (window().size() < prefix.size()) grow();
  if (!window().starts_with(prefix)) return false;
  consume(prefix.size());
  return true;
}

}  // namespace pptrain
