#pragma once

#include <memory>
#include <optional>

#include "pptrain/text/tokenizer.hpp"

struct pcre2_real_code_8;

namespace pptrain {

/// A pattern from tokenizer.json, run by PCRE2 with the meaning that it has there.
class Regex {
 public:
  explicit Regex(std::string_view pattern);
  static Regex literal(std::string_view text);

  /// The first match at or after `from` that is not empty.
  std::optional<ByteRange> find(std::string_view text, size_t from) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace pptrain
