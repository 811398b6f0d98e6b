#include "pptrain/text/python.hpp"

#include "pptrain/base/error.hpp"
#include "pptrain/base/system.hpp"
#include "python_sources.hpp"
#include "subprocess.hpp"

namespace pptrain {
namespace {

/// Python would import from the working directory, where a user's json.py could stand. Ctrl-C is ours to handle.
constexpr const char* python_preamble =
    "import sys; sys.path = [p for p in sys.path if p]; "
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); exec(sys.argv.pop(1))";

std::vector<std::string> python_command(const std::string& python, std::string_view program) {
  return {python, "-c", python_preamble, std::string(program)};
}

}  // namespace

std::string find_python(const std::string& module, std::string_view purpose) {
  const auto chosen = environment("PPTRAIN_PYTHON");
  for (const std::string& python : chosen ? std::vector{*chosen} : std::vector<std::string>{"python3", build_python}) {
    Subprocess probe(python_command(python, "import importlib.util as u; print(bool(u.find_spec(input())))"));
    if (probe.ask(module) == "True\n") return python;
  }
  const std::string tried = chosen.value_or("python3");
  if (module == "csv")
    refuse("{} needs Python 3, and {} does not run. Install it, or set PPTRAIN_PYTHON", purpose, tried);
  refuse(
      "{0} needs Python 3 with {1}, and {2} has none. Run `pip install {1}`, or set PPTRAIN_PYTHON to a Python that "
      "has it",
      purpose, module, tried);
}

PythonHelper::PythonHelper(const std::string& python, std::string_view program, std::string job)
    : process_(std::make_unique<Subprocess>(python_command(python, program))), job_(std::move(job)) {}

PythonHelper::~PythonHelper() = default;

std::string PythonHelper::ask(std::string_view line) {
  auto answer = process_->ask(line);
  if (!answer) fail("the Python process that {} ended. Check that the machine has memory left", job_);
  answer->pop_back();
  return std::move(*answer);
}

std::shared_ptr<PythonHelper> PythonPool::lend(const std::string& python, std::string_view program,
                                               const std::string& job) {
  const std::lock_guard lock(mutex_);
  auto idle = idle_.extract(job);
  auto helper = idle ? std::move(idle.mapped()) : std::make_unique<PythonHelper>(python, program, job);
  return {helper.release(), [this, job](PythonHelper* returned) {
            const std::lock_guard returning(mutex_);
            idle_.emplace(job, returned);
          }};
}

}  // namespace pptrain
