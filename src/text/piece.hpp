#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace pptrain {

/// Where a piece begins, which decides whether it gets a space before it.
enum class Origin : uint8_t { text_start, passage_start, inside };

/// A stretch of text on its way through the tokenizer, with a mark for each byte.
struct Piece {
  std::string_view text;
  std::string_view marks;
  Origin origin = Origin::inside;
  std::optional<int32_t> token;  ///< set once it is known to be an added token

  Piece part(size_t begin, size_t end) const {
    return {
        text.substr(begin, end - begin), marks.substr(begin, end - begin), begin == 0 ? origin : Origin::inside, {}};
  }
  bool starts_marked() const { return marks.front() == '\1'; }
  bool marked() const { return marks.find('\1') != std::string_view::npos; }
};

/// New text, in which inserted bytes take the mark of what they stand for.
class Rewritten {
 public:
  void copy(const Piece& piece) {
    text_ += piece.text;
    marks_ += piece.marks;
  }
  void insert(std::string_view text, bool marked) {
    text_ += text;
    marks_.append(text.size(), marked ? '\1' : '\0');
  }
  Piece in_place_of(const Piece& piece) const { return {text_, marks_, piece.origin, {}}; }

 private:
  std::string text_;
  std::string marks_;
};

using PieceSink = std::function<void(const Piece&)>;
/// Rewrites or splits a piece that is not empty.
using TextStep = std::function<void(const Piece&, const PieceSink&)>;

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};
/// Can be searched with a view.
template <class Value>
using TextMap = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

}  // namespace pptrain
