#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace pptrain {

/// Runs a line of the user's in `sh`, with `variables` (NAME=value) set, while `keep_waiting` says so.
/// Returns how it failed, without the line itself, which may hold a secret. It never outlives this process.
std::optional<std::string> run_user_command(const std::string& line, std::vector<std::string> variables,
                                            const std::function<bool()>& keep_waiting);

}  // namespace pptrain
