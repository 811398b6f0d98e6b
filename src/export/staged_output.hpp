#pragma once

#include "pptrain/base/files.hpp"

namespace pptrain {

/// The absolute path of a folder that `flag` names. Refuses one that has content.
fs::path new_folder(const fs::path& given, std::string_view flag);

/// A new file or folder that is made under a name of this process's own, and gets the user's name only when it is
/// whole.
class StagedOutput {
 public:
  /// `flag` names the target in messages. Removes what killed commands on this host left of the same target.
  StagedOutput(fs::path target, std::string flag);
  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;

  /// Nothing is there at first.
  fs::path path() const { return folder_.get() / "result"; }
  /// Refuses a target that has appeared meanwhile.
  void publish() const;

 private:
  fs::path target_;
  std::string flag_;
  TemporaryPath folder_;
  File lock_;
};

}  // namespace pptrain
