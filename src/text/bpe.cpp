#include "bpe.hpp"

#include <bit>

#include "pptrain/formats/json.hpp"
#include "steps.hpp"

namespace pptrain {
namespace {

size_t character_length(char first_byte) { return std::max(1, std::countl_one(static_cast<uint8_t>(first_byte))); }

/// GPT-2's spelling: printable Latin-1 bytes stand for themselves, the others take the characters from U+0100 on.
TextMap<char> byte_spellings() {
  TextMap<char> bytes;
  unsigned next_spare = 256;
  for (unsigned byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    const unsigned code = printable ? byte : next_spare++;
    const std::string two_bytes{static_cast<char>(0xc0U | code >> 6U), static_cast<char>(0x80U | (code & 63U))};
    bytes[code < 128 ? std::string(1, static_cast<char>(code)) : two_bytes] = static_cast<char>(byte);
  }
  return bytes;
}

/// Empty for a token that no text can produce.
std::string spelled_bytes(std::string_view token) {
  static const TextMap<char> spellings = byte_spellings();
  std::string bytes;
  for (size_t at = 0; at < token.size(); at += character_length(token[at])) {
    const auto found = spellings.find(token.substr(at, character_length(token[at])));
    if (found == spellings.end()) return {};
    bytes += found->second;
  }
  return bytes;
}

uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32U | static_cast<uint32_t>(right);
}

/// Older files write "left right", newer ones a list of the two.
std::pair<std::string, std::string> sides_of(const Json& merge) {
  if (!merge.is_string()) return merge;
  const auto& both = merge.get_ref<const std::string&>();
  const size_t space = both.find(' ');
  return {both.substr(0, space), both.substr(space + 1)};
}

void check_supported(const Json& model) {
  if (field_or<std::string>(model, "type", "BPE") != "BPE") refuse_part("kind of tokenizer", model.at("type"));
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = field(model, option);
    if (!value.is_null() && value != Json("") && value != 0) refuse_part("BPE option", {{option, value}});
  }
}

}  // namespace

/// A node in a linked list. One that was merged into its left neighbour has `merged` as its id.
struct Bpe::Symbol {
  static constexpr int32_t merged = -1;
  static constexpr int32_t none = -1;

  int32_t id;
  size_t begin;
  size_t end;
  int32_t previous = none;
  int32_t next = none;
};

Bpe::Bpe(const Json& model, bool byte_level)
    : byte_level_(byte_level),
      whole_words_first_(field_or(model, "ignore_merges", false)),
      fuse_unknown_(field_or(model, "fuse_unk", false)) {
  check_supported(model);
  TextMap<int32_t> ids;
  for (const auto& [token, id] : model.at("vocab").items()) {
    if (id < 0) refuse("the token {} has a negative id", token);
    ids[token] = id;
    vocabulary_[byte_level ? spelled_bytes(token) : token] = id;
  }
  const auto id_of = [&](const std::string& token) {
    const auto found = ids.find(token);
    if (found == ids.end()) refuse("\"{}\" is used, but is not in the vocabulary. Download the file again", token);
    return found->second;
  };
  int32_t rank = 0;
  for (const Json& merge : model.at("merges")) {
    const auto [left, right] = sides_of(merge);
    merges_[pair_key(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
  }
  if (!field(model, "unk_token").is_null()) unknown_ = id_of(model.at("unk_token"));
  if (!byte_level && !field_or(model, "byte_fallback", false)) return;
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    const auto found =
        vocabulary_.find(byte_level ? std::string(1, static_cast<char>(byte)) : fmt::format("<0x{:02X}>", byte));
    if (found != vocabulary_.end()) byte_tokens_[byte] = found->second;
  }
}

void Bpe::split(std::string_view word, std::vector<Symbol>& symbols) const {
  const auto byte_token = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
  // Hugging Face's tokenizers hold an unknown token back until the next known character, even past fallback bytes.
  std::optional<Symbol> held;
  const auto release = [&] {
    if (held) symbols.push_back(*std::exchange(held, std::nullopt));
  };
  for (size_t at = 0, end = 0; at < word.size(); at = end) {
    const std::string_view unit = word.substr(at, byte_level_ ? 1 : character_length(word[at]));
    end = at + unit.size();
    const auto found = byte_level_ ? vocabulary_.end() : vocabulary_.find(unit);
    if (found != vocabulary_.end()) {
      release();
      symbols.push_back({found->second, at, end});
    } else if (std::ranges::all_of(unit, [&](char byte) { return byte_token(byte).has_value(); })) {
      if (byte_level_) release();
      for (size_t i = at; i < end; ++i) symbols.push_back({*byte_token(word[i]), i, i + 1});
    } else if (unknown_ && !(held && fuse_unknown_)) {
      release();
      held = {*unknown_, at, end};
    }
  }
  release();
}

void Bpe::merge(std::vector<Symbol>& symbols) const {
  struct Candidate {
    int32_t rank;
    int32_t left;
    int32_t result;
    uint64_t pair;
  };
  const auto later = [](const Candidate& a, const Candidate& b) {
    return std::pair(a.rank, a.left) > std::pair(b.rank, b.left);
  };
  const auto pair_at = [&](int32_t left) { return pair_key(symbols[left].id, symbols[symbols[left].next].id); };
  thread_local std::vector<Candidate> heap;
  const auto consider = [&](int32_t left) {
    if (left == Symbol::none || symbols[left].next == Symbol::none) return;
    const auto found = merges_.find(pair_at(left));
    if (found == merges_.end()) return;
    heap.push_back({found->second.rank, left, found->second.result, found->first});
    std::push_heap(heap.begin(), heap.end(), later);
  };

  for (int32_t i = 1; i < std::ssize(symbols); ++i) {
    symbols[i].previous = i - 1;
    symbols[i - 1].next = i;
    consider(i - 1);
  }
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), later);
    const Candidate best = heap.back();
    heap.pop_back();
    Symbol& left = symbols[best.left];
    if (left.next == Symbol::none || pair_at(best.left) != best.pair) continue;  // an earlier merge took one side
    Symbol& right = symbols[left.next];
    left = {best.result, left.begin, std::max(left.end, right.end), left.previous, right.next};
    right.id = Symbol::merged;
    if (left.next != Symbol::none) symbols[left.next].previous = best.left;
    consider(left.previous);
    consider(best.left);
  }
}

void Bpe::encode(const Piece& word, Encoding& output) const {
  thread_local std::vector<Symbol> symbols;
  symbols.clear();
  const auto whole = whole_words_first_ ? vocabulary_.find(word.text) : vocabulary_.end();
  if (whole != vocabulary_.end()) {
    symbols.push_back({whole->second, 0, word.text.size()});
  } else {
    split(word.text, symbols);
    merge(symbols);
  }
  for (const Symbol& symbol : symbols) {
    if (symbol.id == Symbol::merged) continue;
    output.ids.push_back(symbol.id);
    output.marked.push_back(word.part(symbol.begin, symbol.end).marked());
  }
}

}  // namespace pptrain
