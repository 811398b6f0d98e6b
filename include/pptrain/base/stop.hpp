#pragma once

// The request to stop, which a signal raises in one rank and the watchdog spreads to the others.

#include <cstdint>

namespace pptrain {

enum class StopRequest : uint8_t {
  none,
  save,
  skip_copy,  ///< a second signal: the run is saved on this machine, and no copy is waited for
};

/// From here on signals request a stop, instead of ending the process. Call it before any thread starts.
void turn_signals_into_stop();
/// A weaker request than the present one changes nothing.
void request_stop(StopRequest request);
StopRequest stop_request();
inline bool stop_requested() { return stop_request() != StopRequest::none; }

/// Until this is called there is nothing to save, and the watchdog answers a request by ending the job at once.
void take_charge_of_stopping();
bool must_stop_at_once();

}  // namespace pptrain
