#include "pptrain/run/claim.hpp"

#include <unistd.h>

#include <condition_variable>
#include <fstream>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {
namespace {

constexpr std::chrono::seconds between_beats{1};
constexpr double dead_after_seconds = 10;
constexpr double dying_seconds = 3;  // mpirun takes two to end the ranks of a job that was just killed

fs::path make_output_folder(fs::path folder) {
  check_output_folder(folder, 0);
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse("output_dir: cannot make {}: {}. Choose another folder", folder.string(), error.message());
  return folder;
}

template <class Condition>
bool holds_within(double seconds, const Condition& holds) {
  for (const Stopwatch clock; !holds(); std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    note_progress("checking that no other job uses output_dir");
    if (clock.seconds() > seconds) return false;
  }
  return true;
}

}  // namespace

Claim::Claim(fs::path folder)
    : folder_(make_output_folder(std::move(folder))),
      lock_(folder_ / ".lock", File::Mode::append),
      owner_(fmt::format("{} {} ", host_name(), getpid())) {
  if (is_taken()) {
    refuse("output_dir: another job is running in {}. Wait for it, or choose another folder", folder_.string());
  }
  write_file(heartbeat_path(), owner_);
  heartbeat_thread_ = std::jthread([this](const std::stop_token& stop) { write_heartbeats(stop); });
}

Claim::~Claim() {
  heartbeat_thread_ = {};
  std::error_code ignored;  // a claim that stays behind only costs the next job a moment
  if (read_heartbeat().starts_with(owner_)) fs::remove(heartbeat_path(), ignored);
}

// The file is opened for each use, since that is when NFS passes changes on.
std::string Claim::read_heartbeat() const {
  std::string heartbeat;
  std::getline(std::ifstream(heartbeat_path()), heartbeat);
  return heartbeat;
}

bool Claim::is_taken() {
  const File::Lock lock = lock_.try_lock();
  const std::string heartbeat = read_heartbeat();
  if (lock != File::Lock::unsupported && (heartbeat.empty() || heartbeat.starts_with(host_name() + " "))) {
    return !holds_within(dying_seconds, [&] { return lock_.try_lock() == File::Lock::taken; });
  }
  return !heartbeat.empty() && holds_within(dead_after_seconds, [&] { return read_heartbeat() != heartbeat; });
}

void Claim::write_heartbeats(const std::stop_token& stop) const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  for (int64_t count = 0; !never.wait_for(lock, stop, between_beats, [&] { return stop.stop_requested(); }); ++count) {
    // In place, which also works on a full disk.
    if (read_heartbeat().starts_with(owner_)) std::fstream(heartbeat_path()) << owner_ << count;
  }
}

void Claim::confirm() const {
  if (const std::string heartbeat = read_heartbeat(); !heartbeat.empty() && !heartbeat.starts_with(owner_)) {
    fail("output_dir: a job on {} has taken over {}, and continues the run", heartbeat.substr(0, heartbeat.find(' ')),
         folder_.string());
  }
}

}  // namespace pptrain
