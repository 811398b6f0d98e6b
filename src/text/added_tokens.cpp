#include "added_tokens.hpp"

#include "regex.hpp"

namespace pptrain {
namespace {

size_t spaces_at_start(std::string_view text) {
  static const Regex spaces(R"(\A\s+)");
  return spaces.find(text, 0).value_or(ByteRange{}).end;
}

size_t spaces_at_end(std::string_view text) {
  static const Regex spaces(R"((?<!\s)\s++\z)");
  const ByteRange match = spaces.find(text, 0).value_or(ByteRange{});
  return match.end - match.begin;
}

}  // namespace

void AddedTokens::add(const std::string& text, Token token) {
  if (text.empty()) return;
  tokens_[text] = token;
  const auto first = static_cast<uint8_t>(text[0]);
  lengths_by_first_byte_[first].insert(text.size());
  text.size() == 1 ? second_bytes_[first].set() : second_bytes_[first].set(static_cast<uint8_t>(text[1]));
}

void AddedTokens::operator()(const Piece& piece, const PieceSink& next) const {
  const std::string_view text = piece.text;
  if (tokens_.empty()) return next(piece);
  size_t done = 0;
  for (size_t at = 0; at < text.size(); at = std::max(at + 1, done)) {
    const auto first = static_cast<uint8_t>(text[at]);
    if (at + 1 < text.size() && !second_bytes_[first][static_cast<uint8_t>(text[at + 1])]) continue;
    for (const size_t length : lengths_by_first_byte_[first]) {
      const auto found = tokens_.find(text.substr(at, length));
      if (found == tokens_.end()) continue;
      const Token& token = found->second;
      next(piece.part(done, at - (token.takes_space_before ? spaces_at_end(text.substr(done, at - done)) : 0)));
      done = at + found->first.size();
      // The spaces that it swallows do not mark it: an answer's first space must not train the header before it.
      Piece whole = piece.part(at, done);
      whole.token = token.id;
      next(whole);
      if (token.takes_space_after) done += spaces_at_start(text.substr(done));
      break;
    }
  }
  next(piece.part(done, text.size()));
}

}  // namespace pptrain
