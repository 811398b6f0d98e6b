#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace pptrain {

struct SpawnOptions {
  int input;
  std::optional<int> output{};  ///< by default, this process's own
  bool own_group = false;
  std::vector<std::string> variables{};  ///< NAME=value, besides this process's own
};

/// Starts a program from the PATH, for which the caller must wait. Returns its process, or -1 with `errno` set.
pid_t spawn(std::vector<std::string> command, const SpawnOptions& options);

}  // namespace pptrain
