#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "communicator.hpp"
#include "liveness.hpp"
#include "pptrain/base/stop.hpp"

namespace pptrain {

/// A thread that ends the job when any rank fails or hangs. It does not depend on the main thread, so it also works
/// when that is stuck inside a driver. Ranks report to rank 0, which prints the one message and tells all to exit.
/// It also spreads a request to stop.
class Watchdog {
 public:
  Watchdog(double timeout_seconds, bool will_connect);
  /// All ranks must destroy theirs together.
  ~Watchdog();

  /// Until then it watches this process alone.
  void connect(int rank, const std::vector<std::string>& hosts);
  void on_failure(std::function<void(const std::string&)> note);
  [[noreturn]] void end_job(int status, const std::string& message);

 private:
  enum class Kind : uint8_t { heartbeat, failure, exit };
  struct Header {
    Kind kind;
    bool waiting;
    StopRequest stop;
    int status;
    uint64_t progress;
  };
  struct Packet {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct Failure {
    int status;
    std::string message;
    double print_after;  ///< seconds
  };

  void watch(const std::stop_token& stop);
  void poll(double seconds);
  void report_missing_ranks();
  void post(int to_rank, const Header& header, const std::string& text);
  void post_to_partners(const Header& header, const std::string& text);
  void exchange_packets();
  [[noreturn]] void exit_all(int status, const std::string& message);

  double timeout_seconds_;
  bool will_connect_;
  bool reported_missing_ = false;
  std::mutex mutex_;
  int rank_ = 0;
  int size_ = 1;
  Liveness liveness_;
  std::unique_ptr<Communicator> communicator_;
  std::list<Packet> pending_sends_;
  std::optional<Failure> failure_;
  std::function<void(const std::string&)> note_failure_;
  double since_heartbeat_ = 0;
  std::jthread thread_;
};

}  // namespace pptrain
