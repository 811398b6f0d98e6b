#pragma once

#include <atomic>
#include <thread>

#include "pptrain/base/files.hpp"

namespace pptrain {

/// Keeps other jobs out of a folder for as long as this one lives. On one host a lock says that. Across hosts a lock
/// may be missing, local, or left behind by a host that died, so there a file that keeps changing says it.
class Claim {
 public:
  /// Makes the folder. Refuses one that a live job has claimed.
  explicit Claim(fs::path folder);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  /// Fails if this job was suspended for so long that another took the folder.
  void confirm() const;

 private:
  fs::path pulse_path() const { return folder_ / ".claim"; }
  std::string read_pulse() const;
  bool is_taken();
  void beat(const std::stop_token& stop) const;

  fs::path folder_;
  File lock_;
  std::string owner_;
  std::jthread heart_;
};

}  // namespace pptrain
