#pragma once

#include <deque>
#include <memory>

#include "pptrain/base/files.hpp"
#include "pptrain/data/examples.hpp"

namespace pptrain {

struct ExamplePlace {
  int64_t offset = 0;
  int32_t length = 0;
  int32_t targets = 0;
};

/// Examples that stay on disk until a step asks for them. An example's id is its index.
class StoredExamples final : public ExampleSource {
 public:
  void add(const std::shared_ptr<const File>& file, const ExamplePlace& place);

  int64_t size() const override { return std::ssize(places_); }
  int64_t length_of(int64_t index) const override { return places_[index].length; }
  Examples select(std::span<const int64_t> indices) const override;
  /// The examples from `begin` to before `end`.
  Examples range(int64_t begin, int64_t end) const;
  int64_t targets_in(int64_t begin, int64_t end) const;

 private:
  struct Part {
    std::shared_ptr<const File> file;
    int64_t end;
  };

  std::vector<Part> parts_;
  std::deque<ExamplePlace> places_;
};

}  // namespace pptrain
