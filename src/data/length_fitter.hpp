#pragma once

#include <functional>

#include "example.hpp"
#include "pptrain/data/dataset.hpp"

namespace pptrain {

/// Cuts, drops or splits what is longer than train.max_length, leaves out what has no targets, and counts it all.
/// A record comes in one part or several, and no more than one example of it is held.
class LengthFitter {
 public:
  LengthFitter(int64_t max_length, SetReport& report, std::function<void(const ExampleView&)> keep)
      : max_length_(max_length), report_(report), keep_(std::move(keep)) {}

  /// Where the record is split, each further example begins with `start_tokens`.
  void begin(LongExamples policy, std::span<const int32_t> start_tokens);
  void add(const Example& part);
  void end();
  /// In place of `add` and `end`. Each half is cut on its own, and the pair stays only if both keep a target.
  void add_pair(const Example& chosen, const Example& rejected);

 private:
  void append(const ExampleView& part);
  ExampleView pending() const { return {pending_.tokens, pending_.labels}; }

  int64_t max_length_;
  SetReport& report_;
  std::function<void(const ExampleView&)> keep_;

  LongExamples policy_ = LongExamples::cut;
  std::span<const int32_t> start_tokens_;
  Example pending_;
  int64_t length_ = 0;
  int64_t targets_ = 0;
};

}  // namespace pptrain
