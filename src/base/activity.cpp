#include "pptrain/base/activity.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

std::atomic<uint64_t> progress;
std::atomic<bool> waiting;
std::mutex doing_mutex;
std::string doing_now = "starting";

struct Deadline {
  double seconds;
  Stopwatch clock;
};
thread_local std::optional<Deadline> deadline;

}  // namespace

void note_progress() { progress.fetch_add(1, std::memory_order_relaxed); }

void note_progress(std::string doing) {
  const std::lock_guard lock(doing_mutex);
  doing_now = std::move(doing);
  note_progress();
}

Activity current_activity() {
  const std::lock_guard lock(doing_mutex);
  return {progress, waiting, doing_now};
}

void wait_until(const std::function<bool()>& done) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  waiting = true;
  while (!done()) {
    if (deadline && deadline->clock.seconds() > deadline->seconds) fail("no answer within {:g} s", deadline->seconds);
    // Sleeping a small share of the time waited so far adds at most that share to it.
    const std::chrono::nanoseconds pause = (std::chrono::steady_clock::now() - start) / 32;
    if (pause < 5us) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(pause, 500us));
    }
  }
  waiting = false;
  note_progress();
}

void with_deadline(double seconds, const std::function<void()>& work) {
  deadline = {seconds, {}};
  try {
    work();
  } catch (...) {
    deadline.reset();
    throw;
  }
  deadline.reset();
}

}  // namespace pptrain
