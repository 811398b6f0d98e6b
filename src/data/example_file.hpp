#pragma once

// A set's examples on disk, at four bytes a token, and then its report. The file is a row of blocks, each with a
// digest of everything up to its end, so that a damaged or unfinished file is never taken for a whole one.

#include <functional>
#include <optional>

#include "example.hpp"
#include "pptrain/base/digest.hpp"
#include "pptrain/data/stored_examples.hpp"

namespace pptrain {

class ExampleWriter {
 public:
  explicit ExampleWriter(const fs::path& path) : file_(path, File::Mode::append) {}

  void add(const ExampleView& example);
  void finish(std::string_view report);

 private:
  void write_block(std::span<const std::byte> bytes);

  File file_;
  Digest digest_;
  std::vector<int32_t> words_;
};

/// Visits each example, and returns the report. None if the file is not whole.
std::optional<std::string> scan_examples(const File& file,
                                         const std::function<void(const ExampleView&, int64_t offset)>& visit);
Example read_example(const File& file, const ExamplePlace& place);

}  // namespace pptrain
