#include "bpe.hpp"

#include <atomic>

#include "byte_spelling.hpp"
#include "characters.hpp"
#include "pptrain/base/json.hpp"
#include "steps.hpp"

namespace pptrain {
namespace {

constexpr std::string_view sentencepiece_space = "\u2581";

/// A short word and its tokens, in one cache line.
struct alignas(64) KnownWord {
  static constexpr size_t most_tokens = 7;

  uint32_t owner = 0;
  std::array<int32_t, most_tokens> ids{};
  std::array<uint8_t, most_tokens> ends{};
  uint8_t length = 0;
  std::array<char, 24> text{};

  std::string_view word() const { return {text.data(), length}; }
};

/// Most words of a text have come before. Each thread keeps the last word for each hash.
KnownWord& slot_for(std::string_view word) {
  constexpr size_t slots = 1U << 16U;
  thread_local std::vector<KnownWord> known(slots);
  return known[TextHash()(word) % slots];
}

void add_token(int32_t id, const Piece& part, Encoding& output) {
  output.ids.push_back(id);
  output.marked.push_back(part.marked());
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

int32_t token_id_of(const Json& id) {
  if (!id.is_number_unsigned() || id > INT32_MAX)
    refuse("{:.40} is no token id. Download the file again", id.dump(-1, ' ', true));
  return id;
}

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
      fuse_unknown_(field_or(model, "fuse_unk", false)),
      merges_(model.at("merges").size()) {
  static std::atomic<uint32_t> instances = 0;
  serial_ = ++instances;
  check_supported(model);
  TextMap<int32_t> ids;
  for (const auto& [token, id] : model.at("vocab").items()) {
    ids[token] = token_id_of(id);
    vocabulary_[byte_level ? spelled_bytes(token).value_or("") : token] = id;
  }
  const auto id_of = [&](const std::string& token) {
    const auto found = ids.find(token);
    if (found == ids.end()) refuse("\"{}\" is used, but is not in the vocabulary. Download the file again", token);
    return found->second;
  };
  int32_t rank = 0;
  for (const Json& merge : model.at("merges")) {
    const auto [left, right] = sides_of(merge);
    merges_.add({pair_key(id_of(left), id_of(right)), rank++, id_of(left + right)});
    if (right.starts_with(sentencepiece_space)) note_merge_before_space(left, field(model, "unk_token") == left);
  }
  if (byte_level || whole_words_first_ || !vocabulary_.contains(sentencepiece_space)) merges_before_space_.set();
  if (!field(model, "unk_token").is_null()) unknown_ = id_of(model.at("unk_token"));
  if (!byte_level && !field_or(model, "byte_fallback", false)) return;
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    const auto found =
        vocabulary_.find(byte_level ? std::string(1, static_cast<char>(byte)) : fmt::format("<0x{:02X}>", byte));
    if (found != vocabulary_.end()) byte_tokens_[byte] = found->second;
  }
}

void Bpe::note_merge_before_space(std::string_view left, bool is_unknown) {
  // The last letter of these tokens is not the last byte of their text.
  if (left.empty() || is_unknown || left.find("<0x") != std::string_view::npos) {
    merges_before_space_.set();
  } else {
    merges_before_space_.set(static_cast<uint8_t>(left.back()));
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
    const MergeTable::Merge* found = merges_.find(pair_at(left));
    if (!found) return;
    heap.push_back({found->rank, left, found->result, found->pair});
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

void Bpe::encode_word(const Piece& word, Encoding& output) const {
  KnownWord& known = slot_for(word.text);
  if (known.owner == serial_ && known.word() == word.text) {
    for (size_t i = 0, at = 0; at < known.length; at = known.ends[i++]) {
      add_token(known.ids[i], word.part(at, known.ends[i]), output);
    }
    return;
  }

  thread_local std::vector<Symbol> symbols;
  symbols.clear();
  const auto whole = whole_words_first_ ? vocabulary_.find(word.text) : vocabulary_.end();
  if (whole != vocabulary_.end()) {
    symbols.push_back({whole->second, 0, word.text.size()});
  } else {
    split(word.text, symbols);
    merge(symbols);
  }
  std::erase_if(symbols, [](const Symbol& symbol) { return symbol.id == Symbol::merged; });
  size_t covered = 0;  // unknown characters can leave gaps, which a slot cannot describe
  for (const Symbol& symbol : symbols) {
    add_token(symbol.id, word.part(symbol.begin, symbol.end), output);
    covered = symbol.begin == covered ? symbol.end : std::string_view::npos;
  }

  if (covered != word.text.size() || covered > known.text.size() || symbols.size() > KnownWord::most_tokens) return;
  known.owner = serial_;
  known.length = static_cast<uint8_t>(word.text.copy(known.text.data(), covered));
  for (size_t i = 0; i < symbols.size(); ++i) {
    known.ids[i] = symbols[i].id;
    known.ends[i] = static_cast<uint8_t>(symbols[i].end);
  }
}

// SentencePiece's tokenizers hand over whole texts. Cutting those where no merge can reach across changes no token.
void Bpe::encode(const Piece& piece, Encoding& output) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  if (!merges_before_space_.all()) {
    for (size_t at = 0; (at = text.find(sentencepiece_space, at + 1)) != std::string_view::npos;) {
      if (merges_before_space_[static_cast<uint8_t>(text[at - 1])]) continue;
      encode_word(piece.part(std::exchange(done, at), at), output);
    }
  }
  encode_word(piece.part(done, text.size()), output);
}

}  // namespace pptrain
