#pragma once

// What this process is doing. The watchdog reads it to tell slow work from a hang.

#include <cstdint>
#include <functional>
#include <string>

namespace pptrain {

struct Activity {
  uint64_t progress = 0;  ///< grows whenever work gets done
  bool waiting = false;   ///< for another rank or the device
  std::string doing;
};

void note_progress();
/// `doing` completes "rank 3 was ...".
void note_progress(std::string doing);
Activity current_activity();

/// Polls without holding a core. The watchdog is its deadline.
void wait_until(const std::function<bool()>& done);
/// Runs `work`, in which a wait throws once `seconds` have passed. For what has an alternative to ending the job.
void with_deadline(double seconds, const std::function<void()>& work);

}  // namespace pptrain
