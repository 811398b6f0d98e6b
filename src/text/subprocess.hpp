#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace pptrain {

/// A child process that answers lines with lines. It ends with this object.
class Subprocess {
 public:
  explicit Subprocess(std::vector<std::string> command);
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  /// Empty if the process did not start, or has ended.
  std::optional<std::string> ask(std::string_view line);

 private:
  pid_t process_ = -1;
  int socket_ = -1;
};

}  // namespace pptrain
