#pragma once

#include "pptrain/text/tokenizer.hpp"

namespace pptrain {

/// In data.chat_template.
inline constexpr const char* chatml_name = "chatml";
inline constexpr std::array chatml_tokens{"<|im_start|>", "<|im_end|>"};

std::string chatml_template(const Tokenizer& tokenizer);

}  // namespace pptrain
