#pragma once

#include <memory>
#include <string>
#include <vector>

namespace pptrain {

/// A Python that has `module`: PPTRAIN_PYTHON, or else the one on the PATH or the one that the build found.
/// `purpose`, such as "chat data", starts the message if there is none.
std::string find_python(const std::string& module, std::string_view purpose);

class Subprocess;

/// A Python program that answers lines with lines. One thread may use it.
class PythonHelper {
 public:
  /// `job` completes "the Python process that ...".
  PythonHelper(const std::string& python, std::string_view program, std::string job,
               const std::vector<std::string>& arguments = {});
  ~PythonHelper();

  /// The answer comes without its line end.
  std::string ask(std::string_view line);

 private:
  std::unique_ptr<Subprocess> process_;
  std::string job_;
};

}  // namespace pptrain
