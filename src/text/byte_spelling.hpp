#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pptrain {

/// The bytes that a token of a byte-level vocabulary stands for. None if no text can produce it.
std::optional<std::string> spelled_bytes(std::string_view token);

}  // namespace pptrain
