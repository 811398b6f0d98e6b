#pragma once

#include <atomic>
#include <exception>
#include <functional>

namespace pptrain {

/// An exception must not leave a thread of OpenMP. This keeps the first, and skips all later work.
class FirstFailure {
 public:
  void attempt(const std::function<void()>& work) {
    try {
      if (!failed_) work();
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }
  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::atomic<bool> failed_;
  std::exception_ptr failure_;
};

}  // namespace pptrain
