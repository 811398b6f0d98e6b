#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>

#include "piece.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

/// Byte-pair encoding of one word.
class Bpe {
 public:
  Bpe(const nlohmann::json& model, bool byte_level);

  void encode(const Piece& word, Encoding& output) const;

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };
  struct Symbol;

  void split(std::string_view word, std::vector<Symbol>& symbols) const;
  void merge(std::vector<Symbol>& symbols) const;

  bool byte_level_;
  bool whole_words_first_;
  bool fuse_unknown_;
  std::optional<int32_t> unknown_;
  TextMap<int32_t> vocabulary_;  ///< by the bytes that a token stands for
  std::array<std::optional<int32_t>, 256> byte_tokens_;
  std::unordered_map<uint64_t, Merge> merges_;
};

}  // namespace pptrain
