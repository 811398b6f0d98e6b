#pragma once

#include <memory>

#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

struct RenderedChat {
  std::string text;
  std::vector<ByteRange> trained;  ///< each assistant turn's text and its terminator
};

class Subprocess;

/// Runs the model's chat template in the real jinja2, in a Python process of its own. One thread may use it.
class ChatRenderer {
 public:
  explicit ChatRenderer(const Tokenizer& tokenizer);
  ~ChatRenderer();

  /// `record` is the JSON of an object with `messages`, whose roles and contents are text.
  RenderedChat render(std::string_view record);

 private:
  std::unique_ptr<Subprocess> helper_;
};

/// A Python that has jinja2: PPTRAIN_PYTHON, or else the one on the PATH or the one that the build found.
std::string find_python_with_jinja();

}  // namespace pptrain
