#include "file_bytes.hpp"

#include <boost/algorithm/string/predicate.hpp>
#include <boost/iostreams/filter/bzip2.hpp>
#include <boost/iostreams/filter/gzip.hpp>
#include <boost/iostreams/filter/lzma.hpp>
#include <boost/iostreams/filter/zstd.hpp>
#include <boost/iostreams/filtering_streambuf.hpp>
#include <cstring>
#include <fstream>

#include "pptrain/base/error.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/text/unicode.hpp"

namespace pptrain {
namespace {

namespace io = boost::iostreams;
using namespace std::string_view_literals;

constexpr int64_t piece_bytes = 64 * kibibyte;

// Boost takes the end of a cut zstd file for the end of its content. So this frame is read after the file. It unpacks
// to the mark only if the file's own last frame was whole.
constexpr std::string_view closing_frame = "\x28\xb5\x2f\xfd\x20\x08\x43\x00\x00\xff"sv;
constexpr std::string_view closing_mark = "\xff\xff\xff\xff\xff\xff\xff\xff";

[[noreturn]] void refuse_unreadable(const fs::path& path) {
  const char* reason = std::strerror(errno);
  refuse("cannot read the data file {}: {}. Check data.path", printable(path.string()), reason);
}

[[noreturn]] void refuse_damaged(const fs::path& path) {
  refuse("the compressed file {} is cut or damaged. Copy or download it again", printable(path.string()));
}

/// The bytes as they are stored. A pipe cannot be rewound, so those that told the format wait in `ahead`.
struct StoredBytes {
  fs::path path;
  std::ifstream file;
  std::string ahead{};
  std::string behind{};
  int64_t position = 0;

  std::string from_file() {
    std::string piece(piece_bytes, '\0');
    if (file.read(piece.data(), piece_bytes).bad()) refuse_unreadable(path);
    piece.resize(file.gcount());
    position += file.gcount();
    return piece;
  }

  std::string take(size_t most) {
    if (ahead.empty()) ahead = from_file();
    if (ahead.empty()) ahead.swap(behind);
    std::string piece = ahead.substr(0, most);
    ahead.erase(0, most);
    return piece;
  }
};

struct StoredSource : io::source {
  StoredBytes* bytes;

  std::streamsize read(char* to, std::streamsize most) const {
    const std::string piece = bytes->take(most);
    piece.copy(to, piece.size());
    return piece.empty() ? -1 : std::ssize(piece);
  }
};

bool starts_like_bzip2(std::string_view start) {
  return start.size() >= 10 && start.starts_with("BZh") &&
         (start.substr(4, 6) == "1AY&SY" || start.substr(4, 6) == "\x17\x72\x45\x38\x50\x90");
}

}  // namespace

fs::path unpacked_name(const fs::path& path) {
  const auto is_its = [&](const char* extension) { return boost::iequals(path.extension().string(), extension); };
  const bool packed = std::ranges::any_of(std::array{".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"}, is_its);
  return packed ? fs::path(path).replace_extension() : path;
}

struct FileBytes::State {
  StoredBytes stored;
  io::filtering_istreambuf unpacker{};  ///< empty for a plain file
  std::string_view mark{};              ///< what the unpacked bytes must end with
  std::string unpacked{};
  bool ended = false;

  void unpack_more() {
    const size_t size = unpacked.size();
    unpacked.resize(size + piece_bytes);
    try {
      unpacked.resize(size + unpacker.sgetn(&unpacked[size], piece_bytes));
    } catch (const std::ios_base::failure&) {
      refuse_damaged(stored.path);
    }
    ended = unpacked.size() == size;
    if (ended && !unpacked.ends_with(mark)) refuse_damaged(stored.path);
  }
};

FileBytes::FileBytes(const fs::path& path) : state_(new State{{path, std::ifstream(path, std::ios::binary)}}) {
  StoredBytes& stored = state_->stored;
  if (!stored.file) refuse_unreadable(path);
  stored.ahead = stored.from_file();
  io::filtering_istreambuf& unpacker = state_->unpacker;
  if (stored.ahead.starts_with("\x1f\x8b")) {
    unpacker.push(io::gzip_decompressor());
  } else if (stored.ahead.starts_with("\x28\xb5\x2f\xfd") || stored.ahead.starts_with("\x50\x2a\x4d\x18")) {
    unpacker.push(io::zstd_decompressor());
    stored.behind = closing_frame;
    state_->mark = closing_mark;
  } else if (stored.ahead.starts_with("\xfd\x37zXZ")) {
    unpacker.push(io::lzma_decompressor());
  } else if (starts_like_bzip2(stored.ahead)) {
    unpacker.push(io::bzip2_decompressor());
  } else if (unpacked_name(path) != path && stored.ahead.size() < 10) {
    refuse_damaged(path);
  }
  if (is_compressed()) unpacker.push(StoredSource{{}, &stored});
}

FileBytes::FileBytes(FileBytes&&) noexcept = default;
FileBytes::~FileBytes() = default;

std::string FileBytes::next() {
  State& state = *state_;
  if (!is_compressed()) return state.stored.take(piece_bytes);
  while (!state.ended && state.unpacked.size() < piece_bytes + state.mark.size()) state.unpack_more();
  std::string piece =
      state.unpacked.substr(0, std::min<size_t>(piece_bytes, state.unpacked.size() - state.mark.size()));
  state.unpacked.erase(0, piece.size());
  return piece;
}

bool FileBytes::is_compressed() const { return !state_->unpacker.empty(); }

int64_t FileBytes::position() const { return state_->stored.position; }

}  // namespace pptrain
