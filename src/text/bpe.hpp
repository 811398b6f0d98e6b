#pragma once

#include <array>
#include <bitset>
#include <nlohmann/json_fwd.hpp>

#include "merge_table.hpp"
#include "piece.hpp"
#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

int32_t token_id_of(const nlohmann::json& id);

/// Byte-pair encoding of the pieces that a pre-tokenizer leaves.
class Bpe {
 public:
  Bpe(const nlohmann::json& model, bool byte_level);

  void encode(const Piece& piece, Encoding& output) const;

 private:
  struct Symbol;

  void note_merge_before_space(std::string_view left, bool is_unknown);
  void encode_word(const Piece& word, Encoding& output) const;
  void split(std::string_view word, std::vector<Symbol>& symbols) const;
  void merge(std::vector<Symbol>& symbols) const;

  uint32_t serial_ = 0;  ///< tells its remembered words from another tokenizer's
  bool byte_level_;
  bool whole_words_first_;
  bool fuse_unknown_;
  std::optional<int32_t> unknown_;
  TextMap<int32_t> vocabulary_;  ///< by the bytes that a token stands for
  std::array<std::optional<int32_t>, 256> byte_tokens_;
  MergeTable merges_;
  std::bitset<256> merges_before_space_;  ///< the bytes that may share a token with a ▁ after them
};

}  // namespace pptrain
