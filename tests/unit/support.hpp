#pragma once

#include <doctest/doctest.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "pptrain/core/error.hpp"
#include "pptrain/core/files.hpp"
#include "pptrain/data/examples.hpp"

namespace pptrain::testing {

class TemporaryFile {
 public:
  explicit TemporaryFile(std::string_view content)
      : path_(fs::temp_directory_path() / fmt::format("pptrain-test-{}-{}", getpid(), static_cast<void*>(this))) {
    File(path_, File::Mode::replace).write(content);
  }
  ~TemporaryFile() { unlink(path_.c_str()); }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// The message with which `work` is refused, or nothing.
template <class Work>
std::string refusal_of(const Work& work) {
  try {
    work();
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
  return {};
}

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

inline int between(std::mt19937& chance, int least, int most) {
  return least + static_cast<int>(chance() % (most - least + 1));
}

/// Every token of an example is its id, and so is every label but the first.
inline Examples numbered_examples(std::mt19937& chance, int count, int longest) {
  Examples examples;
  for (int id = 0; id < count; ++id) {
    const std::vector<int32_t> tokens(between(chance, 2, longest), id);
    examples.add({tokens, tokens, id});
  }
  return examples;
}

}  // namespace pptrain::testing
