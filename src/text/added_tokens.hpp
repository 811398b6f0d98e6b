#pragma once

#include <array>
#include <bitset>
#include <set>

#include "piece.hpp"

namespace pptrain {

/// A step that cuts added tokens out of the text: the leftmost first, and of those the longest.
class AddedTokens {
 public:
  struct Token {
    int32_t id;
    bool takes_space_before;
    bool takes_space_after;
  };

  void add(const std::string& text, Token token);
  void operator()(const Piece& piece, const PieceSink& next) const;

 private:
  TextMap<Token> tokens_;
  std::array<std::set<size_t, std::greater<>>, 256> lengths_by_first_byte_;
  /// By first byte, the second ones. Without it, tokens made of spaces would be looked up at every space.
  std::array<std::bitset<256>, 256> second_bytes_;
};

}  // namespace pptrain
