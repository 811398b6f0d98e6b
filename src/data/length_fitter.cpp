#include "length_fitter.hpp"

#include <algorithm>

#include "pptrain/base/numbers.hpp"

namespace pptrain {

void LengthFitter::begin(LongExamples policy, std::span<const int32_t> start_tokens) {
  policy_ = policy;
  start_tokens_ = start_tokens.first(std::min<int64_t>(std::ssize(start_tokens), max_length_ - 1));
  pending_.tokens.clear();
  pending_.labels.clear();
  length_ = targets_ = 0;
}

void LengthFitter::append(const ExampleView& part) {
  pending_.tokens.insert(pending_.tokens.end(), part.tokens.begin(), part.tokens.end());
  pending_.labels.insert(pending_.labels.end(), part.labels.begin(), part.labels.end());
}

void LengthFitter::add(const Example& part) {
  ExampleView rest{part.tokens, part.labels};
  targets_ += length_ == 0 ? rest.targets() : rest.length() - std::ranges::count(rest.labels, ignored_label);
  length_ += rest.length();
  while (true) {
    const int64_t taken = std::min(rest.length(), max_length_ - pending().length());
    append({rest.tokens.first(taken), rest.labels.first(taken)});
    rest = {rest.tokens.subspan(taken), rest.labels.subspan(taken)};
    if (rest.length() == 0 || policy_ != LongExamples::split) return;
    keep_(pending());
    pending_ = {};
    append({start_tokens_, start_tokens_});
  }
}

void LengthFitter::add_pair(const Example& chosen, const Example& rejected) {
  bool usable = true;
  for (const Example* half : {&chosen, &rejected}) {
    const ExampleView whole{half->tokens, half->labels};
    const int64_t length = std::min(whole.length(), max_length_);
    const ExampleView kept{whole.tokens.first(length), whole.labels.first(length)};
    const size_t start = pending_.labels.size();
    append(kept);
    usable = usable && kept.targets() > 0;
    if (usable && half == &rejected) pending_.labels[start] = rejected_label;
    length_ = std::max(length_, whole.length());
    targets_ += whole.targets();
  }
  if (!usable) pending_ = {};
  ++report_.pairs;
  end();
}

void LengthFitter::end() {
  const bool too_long = length_ > max_length_;
  report_.targets += targets_;
  report_.longest = std::max(report_.longest, length_);
  if (too_long && policy_ == LongExamples::drop) {
    ++report_.dropped;
    report_.lost_targets += targets_;
    return;
  }
  const int64_t kept_targets = pending().targets();
  if (kept_targets > 0) keep_(pending());
  if (too_long && policy_ == LongExamples::split) {
    ++report_.split;
    return;
  }
  report_.cut += too_long ? 1 : 0;
  report_.lost_targets += targets_ - kept_targets;
  report_.without_targets += kept_targets == 0 ? 1 : 0;
}

}  // namespace pptrain
