#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace pptrain {

class Communicator;
class Watchdog;

/// "Open MPI v4.1.4"
std::string mpi_version();

/// The ranks of the job, and the control messages between them. Without a launcher it is one rank, and MPI never
/// starts.
class World {
 public:
  explicit World(double timeout_seconds);
  ~World();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_root() const { return rank_ == 0; }
  const std::vector<std::string>& hosts() const { return hosts_; }
  /// The ranks on this host, in order, and this one's place among them.
  std::vector<int> neighbours() const;
  int local_rank() const;

  void barrier() const;
  void sum(std::span<double> values) const;
  std::vector<std::string> all_gather(const std::string& text) const;
  /// Copies `count` values from one rank to another. All others return at once.
  void hand_over(std::vector<float>& values, int64_t count, int from_rank, int to_rank) const;

  /// From rank 0.
  template <class T>
  void broadcast(T& value) const {
    static_assert(std::is_trivially_copyable_v<T>);
    broadcast_bytes(std::as_writable_bytes(std::span(&value, 1)));
  }
  template <class T>
  requires requires(T values) { values.resize(0); }
  void broadcast(T& values) const {
    size_t count = values.size();
    broadcast(count);
    values.resize(count);
    broadcast_bytes(std::as_writable_bytes(std::span(values)));
  }

  /// If this rank ends the job with an error, `note` first gets the message, on another thread.
  void on_failure(std::function<void(const std::string&)> note) const;
  /// Ends every rank, with one message and the exit status of `error`.
  [[noreturn]] void abort(const std::exception& error) const;
  /// Ends the job if `work` throws, before the caller's objects are destroyed: with transfers in flight, that could
  /// hang.
  template <class Work>
  void guard(const Work& work) const {
    try {
      work();
    } catch (const std::exception& error) {
      abort(error);
    }
  }

 private:
  void broadcast_bytes(std::span<std::byte> bytes) const;

  int rank_ = 0;
  int size_ = 1;
  std::vector<std::string> hosts_;
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Communicator> control_;
};

}  // namespace pptrain
