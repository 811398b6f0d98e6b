#include "example_file.hpp"

#include <algorithm>
#include <array>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"

// An example is its length and then its tokens, with the bits of each untrained one flipped. Where a label is neither
// its token nor ignored, the length is negative and the labels follow the tokens.

namespace pptrain {
namespace {

constexpr size_t block_words = mebibyte / sizeof(int32_t);
constexpr int64_t word_bytes = sizeof(int32_t);

struct BlockHeader {
  int64_t bytes = 0;  ///< 0 for the block that stands between the examples and the report
  std::array<char, 32> digest{};
};

bool has_own_labels(const ExampleView& example) {
  return !std::ranges::equal(example.tokens, example.labels,
                             [](int32_t token, int32_t label) { return label == token || label == ignored_label; });
}

/// `words` start with an example. Returns how many of them it takes.
size_t unpack_example(std::span<const int32_t> words, Example& example) {
  const auto tokens = words.subspan(1, std::abs(words[0]));
  example.tokens.resize(tokens.size());
  example.labels.resize(tokens.size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    example.tokens[i] = std::max(tokens[i], ~tokens[i]);
    example.labels[i] = tokens[i] < 0 ? ignored_label : tokens[i];
  }
  if (words[0] >= 0) return 1 + tokens.size();
  std::ranges::copy(words.subspan(1 + tokens.size(), tokens.size()), example.labels.begin());
  return 1 + 2 * tokens.size();
}

class BlockReader {
 public:
  explicit BlockReader(const File& file) : file_(file), size_(file.size()) {}

  /// False if the block is not whole.
  template <class Buffer>
  bool read(Buffer& buffer) {
    constexpr int64_t header_bytes = sizeof(BlockHeader);
    BlockHeader header;
    if (size_ - end_ < header_bytes) return false;
    file_.read(end_, std::as_writable_bytes(std::span(&header, 1)));
    start_ = end_ + header_bytes;
    if (header.bytes < 0 || header.bytes > size_ - start_ || header.bytes % sizeof(buffer[0]) != 0) return false;
    end_ = start_ + header.bytes;
    buffer.resize(header.bytes / sizeof(buffer[0]));
    file_.read(start_, std::as_writable_bytes(std::span(buffer)));
    return std::ranges::equal(digest_.add(std::as_bytes(std::span(buffer))).hex(), header.digest);
  }
  int64_t start() const { return start_; }

 private:
  const File& file_;
  int64_t size_;
  Digest digest_;
  int64_t start_ = 0;
  int64_t end_ = 0;
};

}  // namespace

void ExampleWriter::add(const ExampleView& example) {
  const auto length = static_cast<int32_t>(example.length());
  const bool own_labels = has_own_labels(example);
  words_.push_back(own_labels ? -length : length);
  for (int32_t i = 0; i < length; ++i) {
    words_.push_back(example.labels[i] == ignored_label ? ~example.tokens[i] : example.tokens[i]);
  }
  if (own_labels) words_.insert(words_.end(), example.labels.begin(), example.labels.end());
  if (words_.size() < block_words) return;
  write_block(std::as_bytes(std::span(words_)));
  words_.clear();
}

void ExampleWriter::finish(std::string_view report) {
  if (!words_.empty()) write_block(std::as_bytes(std::span(words_)));
  write_block({});
  write_block(std::as_bytes(std::span(report)));
}

void ExampleWriter::write_block(std::span<const std::byte> bytes) {
  BlockHeader header{std::ssize(bytes)};
  digest_.add(bytes).hex().copy(header.digest.data(), header.digest.size());
  try {
    file_.write(std::as_bytes(std::span(&header, 1)));
    file_.write(bytes);
  } catch (const std::runtime_error& error) {
    fail("{}. Tokens take 4 bytes each in data.cache_dir or, for a pipe or a small set, in TMPDIR", error.what());
  }
}

std::optional<std::string> scan_examples(const File& file,
                                         const std::function<void(const ExampleView&, int64_t offset)>& visit) {
  BlockReader blocks(file);
  std::vector<int32_t> words;
  Example example;
  do {
    if (!blocks.read(words)) return std::nullopt;
    for (size_t at = 0; at < words.size();) {
      const int64_t offset = blocks.start() + static_cast<int64_t>(at) * word_bytes;
      at += unpack_example(std::span(words).subspan(at), example);
      visit({example.tokens, example.labels}, offset);
    }
    note_progress();
  } while (!words.empty());
  std::string report;
  return blocks.read(report) ? std::optional(report) : std::nullopt;
}

Example read_example(const File& file, const ExamplePlace& place) {
  std::vector<int32_t> words(1 + place.length);
  file.read(place.offset, std::as_writable_bytes(std::span(words)));
  if (words[0] < 0) {
    words.resize(words.size() + place.length);
    file.read(place.offset, std::as_writable_bytes(std::span(words)));
  }
  if (words[0] != place.length && words[0] != -place.length) {
    fail("{} was changed while this job used it. Run the job again", file.path().string());
  }
  Example example;
  unpack_example(words, example);
  return example;
}

}  // namespace pptrain
