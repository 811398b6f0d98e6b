#pragma once

#include <atomic>
#include <thread>

#include "pptrain/base/files.hpp"

namespace pptrain {

/// Keeps other jobs out of a folder for as long as this one lives. On one host it uses a file lock. Across hosts a
/// lock may be unsupported, local to a host, or left behind by a host that died, so it also writes a heartbeat file.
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
  fs::path heartbeat_path() const { return folder_ / ".claim"; }
  std::string read_heartbeat() const;
  bool is_taken();
  void write_heartbeats(const std::stop_token& stop) const;

  fs::path folder_;
  File lock_;
  std::string owner_;
  std::jthread heartbeat_thread_;
};

}  // namespace pptrain
