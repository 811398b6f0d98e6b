#pragma once

#include <mpi.h>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"

namespace pptrain {

inline void check_mpi(int result) {
  if (result == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, ' ');
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  fail("MPI failed: {}. Check the network between the hosts", text.substr(0, length));
}

inline bool is_complete(MPI_Request& request) {
  int done = 0;
  check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
  return done != 0;
}

/// MPI's own waits spin, and would take the core from a rank that has work.
inline void complete(MPI_Request& request) {
  if (request != MPI_REQUEST_NULL) wait_until([&] { return is_complete(request); });
}

/// Calls a non-blocking MPI function with a request after its arguments, and waits for that.
template <class Function, class... Args>
void run_mpi(Function start, Args... args) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(start(args..., &request));
  complete(request);
}

/// The ranks that give the same colour, in the world's order. All ranks must construct one together.
class Communicator {
 public:
  explicit Communicator(int colour = 0) { check_mpi(MPI_Comm_split(MPI_COMM_WORLD, colour, 0, &handle_)); }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { MPI_Comm_free(&handle_); }

  MPI_Comm get() const { return handle_; }

 private:
  MPI_Comm handle_ = MPI_COMM_NULL;
};

}  // namespace pptrain
