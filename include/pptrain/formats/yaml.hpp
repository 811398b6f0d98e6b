#pragma once

#include <optional>

#include "pptrain/base/json.hpp"

namespace pptrain {

/// One YAML document with the types that PyYAML gives it, except that 2e-4 is a number too. Aliases and merge keys are
/// expanded. Refuses over 16 MiB, 64 levels or a million values, and names `origin` then.
Json parse_yaml(const std::string& text, const std::string& origin);
/// The YAML between two lines of --- at the top of a Markdown file, with the same line numbers.
std::optional<std::string> front_matter_of(const fs::path& markdown);
Json read_yaml_file(const fs::path& file);

}  // namespace pptrain
