#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace pptrain {

/// Labels follow Hugging Face's convention: not shifted, and ignored_label where nothing is trained.
struct ExampleView {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;
  int64_t id = 0;  ///< its place in the data, which keys its dropout

  int64_t length() const { return std::ssize(tokens); }
  /// The first label has no token before it to be predicted from.
  int64_t targets() const;
};

/// Examples one after another in flat lists, which is also how they travel between ranks.
struct Examples {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  std::vector<int64_t> ends;
  std::vector<int64_t> ids;

  int64_t size() const { return std::ssize(ends); }
  ExampleView operator[](int64_t index) const;
  void add(const ExampleView& example);
  Examples select(std::span<const int64_t> indices) const;

  int64_t targets() const;
  int64_t longest() const;
};

}  // namespace pptrain
