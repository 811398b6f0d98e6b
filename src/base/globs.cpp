#include "pptrain/base/globs.hpp"

#include <fnmatch.h>

#include <sstream>

namespace pptrain {

bool is_among(const std::string& word, std::string_view globs) {
  std::istringstream list{std::string(globs)};
  for (std::string glob; list >> glob;) {
    if (fnmatch(glob.c_str(), word.c_str(), 0) == 0) return true;
  }
  return false;
}

}  // namespace pptrain
