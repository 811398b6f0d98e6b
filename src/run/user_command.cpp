#include "user_command.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "pptrain/base/spawn.hpp"

namespace pptrain {
namespace {

// Standard input is a pipe from this process. If that closes without a line, the command's process group is ended.
// The command comes in the environment, since every user of the machine can read a process's arguments.
constexpr const char* with_lifeline = R"(exec 3<&0 >&2; { read -r _ <&3 || kill -s KILL 0; } & )"
                                      R"(exec sh -c 'eval "unset PPTRAIN_COMMAND; $PPTRAIN_COMMAND"' </dev/null 3<&-)";

std::optional<std::string> await_exit(pid_t child, const std::function<bool()>& keep_waiting) {
  int status = 0;
  for (; waitpid(child, &status, WNOHANG) == 0; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (keep_waiting()) continue;
    kill(-child, SIGKILL);
    waitpid(child, &status, 0);
    return "did not end in time";
  }
  if (WIFSIGNALED(status)) return fmt::format("was ended by signal {}", WTERMSIG(status));
  if (WEXITSTATUS(status) != 0) return fmt::format("failed with status {}", WEXITSTATUS(status));
  return std::nullopt;
}

}  // namespace

std::optional<std::string> run_user_command(const std::string& line, std::vector<std::string> variables,
                                            const std::function<bool()>& keep_waiting) {
  variables.push_back("PPTRAIN_COMMAND=" + line);
  std::array<int, 2> lifeline{-1, -1};
  const pid_t child = pipe2(lifeline.data(), O_CLOEXEC) == 0
                          ? spawn({"sh", "-c", with_lifeline},
                                  {.input = lifeline[0], .own_group = true, .variables = std::move(variables)})
                          : -1;
  auto failure = child > 0 ? await_exit(child, keep_waiting) : fmt::format("cannot start: {}", std::strerror(errno));
  if (!failure) dprintf(lifeline[1], "\n");
  for (const int end : lifeline) close(end);
  return failure;
}

}  // namespace pptrain
