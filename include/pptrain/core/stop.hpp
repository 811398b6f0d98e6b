#pragma once

// The request to stop, which a signal raises in one rank and the watchdog spreads to the others.

namespace pptrain {

/// From here on SIGTERM, SIGUSR1 and SIGINT request a stop, instead of ending the process.
void turn_signals_into_stop();
void request_stop();
bool stop_requested();

/// Until this is called there is nothing to save, and the watchdog answers a request by ending the job at once.
void take_charge_of_stopping();
bool must_stop_at_once();

}  // namespace pptrain
