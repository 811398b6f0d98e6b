#pragma once

#include <map>
#include <memory>
#include <mutex>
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
  PythonHelper(const std::string& python, std::string_view program, std::string job);
  ~PythonHelper();

  /// The answer comes without its line end.
  std::string ask(std::string_view line);

 private:
  std::unique_ptr<Subprocess> process_;
  std::string job_;
};

/// Keeps helpers between their uses, since starting Python takes longer than reading a small file. Threads may share
/// it.
class PythonPool {
 public:
  /// An idle helper for the same job, or a new one. It comes back with the last copy, which the pool must outlive.
  std::shared_ptr<PythonHelper> lend(const std::string& python, std::string_view program, const std::string& job);

 private:
  std::mutex mutex_;
  std::multimap<std::string, std::unique_ptr<PythonHelper>> idle_;
};

}  // namespace pptrain
