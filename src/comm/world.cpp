#include "pptrain/comm/world.hpp"

#include <algorithm>
#include <numeric>

#include "communicator.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/base/system.hpp"
#include "watchdog.hpp"

namespace pptrain {
namespace {

bool has_launcher() { return launched_by_mpirun() || environment("PMIX_RANK") || environment("PMI_RANK"); }

}  // namespace

std::string mpi_version() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, ' ');
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.substr(0, std::min<size_t>(length, text.find_first_of(",\n")));
}

World::World(double timeout_seconds)
    : hosts_{host_name()}, watchdog_(std::make_unique<Watchdog>(timeout_seconds, has_launcher())) {
  if (!has_launcher()) return;
  guard([&] {
    note_progress("starting MPI");
    int threading = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading));
    if (threading < MPI_THREAD_MULTIPLE)
      refuse("this MPI lacks MPI_THREAD_MULTIPLE. Build pptrain with Open MPI 4 or 5");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    note_progress("connecting to the other ranks");
    control_ = std::make_unique<Communicator>();
    hosts_ = all_gather(host_name());
    watchdog_->connect(rank_, hosts_);
  });
}

World::~World() {
  if (!control_) return;
  note_progress("waiting for the other ranks to finish");
  guard([&] { barrier(); });
  watchdog_.reset();
  control_.reset();
  MPI_Finalize();
}

std::vector<int> World::neighbours() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (hosts_[rank] == hosts_[rank_]) ranks.push_back(rank);
  }
  return ranks;
}

int World::local_rank() const {
  return static_cast<int>(std::count(hosts_.begin(), hosts_.begin() + rank_, hosts_[rank_]));
}

void World::barrier() const {
  if (size_ > 1) run_mpi(MPI_Ibarrier, control_->get());
}

void World::sum(std::span<double> values) const {
  if (size_ == 1) return;
  // Every rank adds in the same order, so that all get the same bits.
  std::vector<double> all(values.size() * size_);
  const int count = static_cast<int>(values.size());
  run_mpi(MPI_Iallgather, values.data(), count, MPI_DOUBLE, all.data(), count, MPI_DOUBLE, control_->get());
  std::ranges::fill(values, 0.0);
  for (size_t i = 0; i < all.size(); ++i) values[i % values.size()] += all[i];
}

std::vector<std::string> World::all_gather(const std::string& text) const {
  if (size_ == 1) return {text};
  const int length = static_cast<int>(text.size());
  std::vector<int> lengths(size_);
  run_mpi(MPI_Iallgather, &length, 1, MPI_INT, lengths.data(), 1, MPI_INT, control_->get());
  std::vector<int> starts(size_);
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
  std::string all(starts.back() + lengths.back(), ' ');
  run_mpi(MPI_Iallgatherv, text.data(), length, MPI_CHAR, all.data(), lengths.data(), starts.data(), MPI_CHAR,
          control_->get());
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) texts[rank] = all.substr(starts[rank], lengths[rank]);
  return texts;
}

void World::hand_over(std::vector<float>& values, int64_t count, int from_rank, int to_rank) const {
  if (from_rank == to_rank) return;
  if (rank_ == from_rank)
    run_mpi(MPI_Isend, values.data(), static_cast<int>(count), MPI_FLOAT, to_rank, 0, control_->get());
  if (rank_ != to_rank) return;
  values.resize(count);
  run_mpi(MPI_Irecv, values.data(), static_cast<int>(count), MPI_FLOAT, from_rank, 0, control_->get());
}

void World::broadcast_bytes(std::span<std::byte> bytes) const {
  while (size_ > 1 && !bytes.empty()) {
    const int count = static_cast<int>(std::min<size_t>(bytes.size(), gibibyte));
    run_mpi(MPI_Ibcast, bytes.data(), count, MPI_BYTE, 0, control_->get());
    bytes = bytes.subspan(count);
  }
}

void World::on_failure(std::function<void(const std::string&)> note) const { watchdog_->on_failure(std::move(note)); }

void World::abort(const std::exception& error) const { watchdog_->end_job(exit_status_of(error), error.what()); }

}  // namespace pptrain
