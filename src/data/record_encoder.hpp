#pragma once

#include <future>

#include "pptrain/text/chat.hpp"

namespace pptrain {

struct Example {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
};

/// Read by the first thread that needs it, since records of ids need none.
using LazyTokenizer = std::shared_future<std::unique_ptr<const Tokenizer>>;

/// Turns a record into an example, by the fields that it has. One thread may use it.
class RecordEncoder {
 public:
  RecordEncoder(LazyTokenizer tokenizer, int vocabulary) : tokenizer_(std::move(tokenizer)), vocabulary_(vocabulary) {}

  Example encode(std::string_view json);

 private:
  Example encode_chat(std::string_view json);

  LazyTokenizer tokenizer_;
  int vocabulary_;
  std::unique_ptr<ChatRenderer> renderer_;
};

}  // namespace pptrain
