#pragma once

// Facts about the machine and the process.

#include <cstdint>
#include <optional>
#include <string>

namespace pptrain {

/// An empty variable counts as unset.
std::optional<std::string> environment(const char* name);
/// Where the user's programs keep their caches.
std::string cache_home();
bool launched_by_mpirun();
std::string host_name();
std::string processor_name();
/// Host memory that can be taken without swapping or passing a limit of the process's cgroups.
int64_t available_host_bytes();
/// The cores' worth of time that the process's cgroups allow, if they limit it.
std::optional<int> core_quota();

}  // namespace pptrain
