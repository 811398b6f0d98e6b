#include <unistd.h>

#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/runtime/device.hpp"

namespace pptrain {

std::string check_output_folder(const fs::path& folder, int64_t bytes, std::string_view setting) {
  fs::path existing = fs::absolute(folder);
  for (std::error_code unreadable; !fs::exists(existing, unreadable);) existing = existing.parent_path();
  if (!fs::is_directory(existing) || access(existing.c_str(), W_OK | X_OK) != 0) {
    refuse("{}: {} is no folder that you can write to. Choose another", setting, existing.string());
  }
  const fs::space_info disk = fs::space(existing);
  const std::string room = format_bytes(static_cast<int64_t>(disk.available));
  // Some network file systems report no size at all.
  if (disk.capacity > 0 && disk.available < static_cast<uintmax_t>(bytes)) {
    refuse("{}: the run needs {} in {}, and its disk has {} free. Make room, or choose another folder", setting,
           format_bytes(bytes), folder.string(), room);
  }
  return fmt::format("{} is writable, with {} free", folder.string(), room);
}

}  // namespace pptrain
