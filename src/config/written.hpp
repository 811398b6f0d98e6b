#pragma once

#include <map>

#include "value.hpp"

namespace pptrain {

/// Values by full name. An entry of a list of tables has its index in the name: "data.0.path".
using WrittenValues = std::map<std::string, Value>;

WrittenValues read_toml_file(const fs::path& file);
/// `text` is TOML, or else a bare string.
WrittenValues read_setting(const std::string& key, const std::string& text, const std::string& origin);
/// Text that reads as the same value.
std::string toml_of(const Value& value);

}  // namespace pptrain
