#include "watchdog.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>

#include "pptrain/base/log.hpp"
#include "pptrain/base/system.hpp"

namespace pptrain {
namespace {

// Each poll also drives MPI's progress on the main thread's transfers, while that thread computes.
constexpr std::chrono::milliseconds between_polls{10};
constexpr std::chrono::seconds wait_for_note{2};
// Rank 0 may be about to fail in the same way, and its own message needs no rank's name.
constexpr double wait_for_own_failure_seconds = 0.25;
constexpr double root_answer_seconds = 5;
constexpr double heartbeat_seconds = 0.1;
constexpr double least_connect_seconds = 30;  // ranks start at different times, and MPI reports no progress
constexpr double missing_after_seconds = 0.6;

}  // namespace

Watchdog::Watchdog(double timeout_seconds, bool will_connect)
    : timeout_seconds_(timeout_seconds),
      will_connect_(will_connect),
      liveness_({host_name()}, will_connect ? std::max(timeout_seconds, least_connect_seconds) : timeout_seconds),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

Watchdog::~Watchdog() {
  thread_.request_stop();
  thread_.join();
  if (!communicator_) return;
  // A send completes only once it is received, so after this barrier none is left for MPI_Finalize to complain about.
  MPI_Request barrier = MPI_REQUEST_NULL;
  wait_until([&] {
    exchange_packets();
    if (pending_sends_.empty() && barrier == MPI_REQUEST_NULL) MPI_Ibarrier(communicator_->get(), &barrier);
    return pending_sends_.empty() && is_complete(barrier);
  });
}

void Watchdog::connect(int rank, const std::vector<std::string>& hosts) {
  auto communicator = std::make_unique<Communicator>();  // outside the lock, since it can hang
  const std::lock_guard lock(mutex_);
  communicator_ = std::move(communicator);
  rank_ = rank;
  size_ = static_cast<int>(hosts.size());
  liveness_ = Liveness(hosts, timeout_seconds_);
}

void Watchdog::on_failure(std::function<void(const std::string&)> note) {
  const std::lock_guard lock(mutex_);
  note_failure_ = [earlier = note_failure_, own = std::move(note)](const std::string& message) {
    if (earlier) earlier(message);
    own(message);
  };
}

void Watchdog::end_job(int status, const std::string& message) {
  {
    const std::lock_guard lock(mutex_);
    // The signal also reaches child processes, so their failure is then not an error.
    if (rank_ == 0 && must_stop_at_once()) exit_all(stopped_status, std::string(nothing_to_save));
    if (rank_ == 0) exit_all(status, message);
    failure_ = {status, liveness_.name_of(rank_) + ": " + message, root_answer_seconds};
    post(0, {Kind::failure, false, StopRequest::none, status, 0}, failure_->message);
  }
  for (;;) pause();
}

void Watchdog::watch(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const Stopwatch clock;
    std::this_thread::sleep_for(between_polls);
    const std::lock_guard lock(mutex_);
    try {
      // A job that was suspended as a whole has not hung, so a long gap counts as a short one.
      poll(std::min(clock.seconds(), 0.25));
    } catch (const std::exception& error) {
      exit_all(1, error.what());
    }
  }
}

void Watchdog::poll(double seconds) {
  const Activity activity = current_activity();
  liveness_.pass_time(seconds);
  liveness_.report(rank_, activity);
  if (communicator_) exchange_packets();
  since_heartbeat_ += seconds;
  if (since_heartbeat_ > std::min(heartbeat_seconds, timeout_seconds_ / 10)) {
    since_heartbeat_ = 0;
    post_to_partners({Kind::heartbeat, activity.waiting, stop_request(), 0, activity.progress}, activity.doing);
  }
  if (stop_requested()) report_missing_ranks();
  if (must_stop_at_once() && rank_ == 0 && (communicator_ || !will_connect_)) {
    exit_all(stopped_status, std::string(nothing_to_save));
  }
  if (failure_) {
    failure_->print_after -= seconds;
    if (failure_->print_after < 0) exit_all(failure_->status, failure_->message);
    return;
  }
  // If rank 0 is silent, rank 1 reports that. The other ranks wait longer, so that there is only one message.
  const auto hang = rank_ == 0 ? liveness_.verdict() : liveness_.silence_of(0, rank_ == 1 ? 0 : root_answer_seconds);
  if (hang) exit_all(1, *hang);
}

/// When a rank dies, the launcher signals the others, and kills them long before the timeout could name it.
void Watchdog::report_missing_ranks() {
  const int watched = rank_ == 0 ? size_ : 1;
  for (int rank = 0; rank < watched && rank_ <= 1 && !reported_missing_; ++rank) {
    const auto missing = liveness_.absence_of(rank, missing_after_seconds);
    if (missing) log("pptrain: warning: {}", *missing);
    reported_missing_ = missing.has_value();
  }
}

void Watchdog::post(int to_rank, const Header& header, const std::string& text) {
  Packet& packet =
      pending_sends_.emplace_back(Packet{std::string(reinterpret_cast<const char*>(&header), sizeof header) + text});
  MPI_Issend(packet.bytes.data(), static_cast<int>(packet.bytes.size()), MPI_CHAR, to_rank, 0, communicator_->get(),
             &packet.request);
}

void Watchdog::post_to_partners(const Header& header, const std::string& text) {
  for (int other = 0; other < size_; ++other) {
    if (other != rank_ && (rank_ == 0 || other == 0 || header.kind == Kind::exit)) post(other, header, text);
  }
}

void Watchdog::exchange_packets() {
  std::erase_if(pending_sends_, [](Packet& packet) { return is_complete(packet.request); });
  for (;;) {
    int arrived = 0;
    MPI_Status probed;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, 0, communicator_->get(), &arrived, &probed));
    if (arrived == 0) return;
    int length = 0;
    MPI_Get_count(&probed, MPI_CHAR, &length);
    std::string bytes(length, ' ');
    check_mpi(MPI_Recv(bytes.data(), length, MPI_CHAR, probed.MPI_SOURCE, 0, communicator_->get(), MPI_STATUS_IGNORE));
    Header header{};
    std::memcpy(&header, bytes.data(), sizeof header);
    const std::string text = bytes.substr(sizeof header);
    if (header.kind == Kind::exit) _exit(header.status);
    request_stop(header.stop);
    if (header.kind == Kind::heartbeat) liveness_.report(probed.MPI_SOURCE, {header.progress, header.waiting, text});
    if (header.kind == Kind::failure && !failure_) failure_ = {header.status, text, wait_for_own_failure_seconds};
  }
}

void Watchdog::exit_all(int status, const std::string& message) {
  log("pptrain: {}: {}", status == stopped_status ? "stopped by a signal" : "error", message);
  std::future<void> noted;  // on a thread of its own, since a disk that hangs may be the failure
  if (note_failure_ && status != stopped_status) {
    noted = std::async(std::launch::async, note_failure_, message);
    noted.wait_for(wait_for_note);
  }
  post_to_partners({Kind::exit, false, StopRequest::none, status, 0}, "");
  const Stopwatch clock;
  for (Packet& packet : pending_sends_) {
    for (int done = 0; done == 0 && clock.seconds() < 0.5; std::this_thread::yield()) {
      MPI_Test(&packet.request, &done, MPI_STATUS_IGNORE);
    }
  }
  _exit(status);
}

}  // namespace pptrain
