#include "subprocess.hpp"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/spawn.hpp"

namespace pptrain {

Subprocess::Subprocess(std::vector<std::string> command) {
  // A socket, since writing to a dead process's pipe would raise SIGPIPE.
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot start {}: {}", command.front(), std::strerror(errno));
  }
  socket_ = ends[0];
  process_ = spawn(std::move(command), {.input = ends[1], .output = ends[1]});
  close(ends[1]);
}

Subprocess::~Subprocess() {
  if (process_ > 0) {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  close(socket_);
}

std::optional<std::string> Subprocess::ask(std::string_view line) {
  const std::string question = std::string(line) + '\n';
  for (size_t sent = 0; sent < question.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(send(socket_, &question[sent], question.size() - sent, MSG_NOSIGNAL));
    if (count < 0) return std::nullopt;
    sent += count;
  }
  std::string answer;
  std::array<char, 65536> piece;
  while (!answer.ends_with('\n')) {
    const ssize_t count = TEMP_FAILURE_RETRY(recv(socket_, piece.data(), piece.size(), 0));
    if (count <= 0) return std::nullopt;
    answer.append(piece.data(), count);
    note_progress();
  }
  return answer;
}

}  // namespace pptrain
