#pragma once

#include <string>
#include <string_view>

namespace pptrain {

/// Whether `word` fits one of the globs, which have spaces between them.
bool is_among(const std::string& word, std::string_view globs);

}  // namespace pptrain
