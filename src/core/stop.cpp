#include "pptrain/core/stop.hpp"

#include <atomic>
#include <csignal>

namespace pptrain {
namespace {

std::atomic<bool> requested;
std::atomic<bool> in_charge;

}  // namespace

void turn_signals_into_stop() {
  for (const int number : {SIGTERM, SIGUSR1, SIGINT}) std::signal(number, [](int) { request_stop(); });
  // Neither a log that nobody reads any more nor a limit on file sizes may end the process without a word.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, [](int) {});
}

void request_stop() { requested = true; }
bool stop_requested() { return requested; }
void take_charge_of_stopping() { in_charge = true; }
bool must_stop_at_once() { return requested && !in_charge; }

}  // namespace pptrain
