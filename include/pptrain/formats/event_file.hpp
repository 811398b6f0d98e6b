#pragma once

#include "pptrain/base/files.hpp"

namespace pptrain {

/// Scalars for TensorBoard.
class EventFile {
 public:
  /// Replaces the event files of earlier starts, which may hold steps that a resume has dropped.
  explicit EventFile(const fs::path& folder);

  void add(std::string_view tag, int64_t step, double value, double unix_seconds);
  void flush();

 private:
  void add_event(double unix_seconds, const std::string& fields);

  File file_;
  std::string unwritten_;
};

double unix_seconds_now();

}  // namespace pptrain
