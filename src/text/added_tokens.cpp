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
  lengths_by_first_byte_[static_cast<unsigned char>(text.front())].insert(text.size());
}

void AddedTokens::operator()(const Piece& piece, const PieceSink& next) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  for (size_t at = 0; at < text.size(); at = std::max(at + 1, done)) {
    for (const size_t length : lengths_by_first_byte_[static_cast<unsigned char>(text[at])]) {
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
