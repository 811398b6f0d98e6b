#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace pptrain {

/// A stretch of text on its way through the tokenizer, with a mark for each byte.
struct Piece {
  std::string_view text;
  std::string_view marks;
  bool starts_text = false;
  std::optional<int32_t> token;  ///< set once it is known to be an added token

  Piece part(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), marks.substr(begin, end - begin), starts_text && begin == 0, {}};
  }
  bool marked() const { return marks.find('\1') != std::string_view::npos; }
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
