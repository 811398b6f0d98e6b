#pragma once

#include <optional>
#include <string>

namespace pptrain {

/// What to write instead, if other trainers have a key of this name, in whatever table.
std::optional<std::string> our_way_for(const std::string& key);

}  // namespace pptrain
