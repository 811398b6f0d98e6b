#include "pptrain/base/stop.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

namespace pptrain {
namespace {

using Clock = std::chrono::steady_clock;

// One Ctrl-C or `timeout` can reach a rank by several ways, and must still count as one signal.
constexpr std::chrono::milliseconds same_signal_within{500};

std::atomic<StopRequest> requested;
std::atomic<Clock::time_point> first_requested_at;
std::atomic<bool> in_charge;

void on_signal(int number) {
  // The launchers pass a signal on as SIGUSR2, and repeat that.
  const bool is_second =
      stop_requested() && number != SIGUSR2 && Clock::now() - first_requested_at.load() > same_signal_within;
  request_stop(is_second ? StopRequest::skip_copy : StopRequest::save);
}

}  // namespace

void turn_signals_into_stop() {
  // oneDNN's GEMM can move the stack pointer into its data, which a handler's frame would overwrite. So every thread
  // inherits a mask that blocks signals, and one idle thread takes them. The mask also turns SIGPIPE and SIGXFSZ into
  // errors of the write that caused them.
  sigset_t blocked;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  for (const int number : {SIGTERM, SIGINT, SIGUSR1, SIGUSR2}) std::signal(number, on_signal);
  if (std::signal(SIGHUP, on_signal) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup
  std::thread([blocked] {
    pthread_setname_np(pthread_self(), "signals");
    pthread_sigmask(SIG_UNBLOCK, &blocked, nullptr);
    for (;;) pause();
  }).detach();
}

void request_stop(StopRequest request) {
  if (!stop_requested()) first_requested_at = Clock::now();
  for (StopRequest present = requested; present < request;) requested.compare_exchange_weak(present, request);
}

StopRequest stop_request() { return requested; }
void take_charge_of_stopping() { in_charge = true; }
bool must_stop_at_once() { return stop_requested() && !in_charge; }

}  // namespace pptrain
