#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace pptrain {

/// A preference pair is kept as one example, so that nothing parts it. This label starts its rejected half.
inline constexpr int32_t rejected_label = -101;

/// Labels follow Hugging Face's convention: not shifted, and ignored_label where nothing is trained.
struct ExampleView {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;
  int64_t id = 0;  ///< its place in the data, which keys its dropout

  int64_t length() const { return std::ssize(tokens); }
  /// The first label has no token before it to be predicted from.
  int64_t targets() const;
};

/// The chosen and the rejected half of a pair, or else the example alone.
std::vector<ExampleView> halves_of(const ExampleView& example);

struct Examples;

/// Examples that steps can be made of, wherever they are kept.
class ExampleSource {
 public:
  virtual int64_t size() const = 0;
  virtual int64_t length_of(int64_t index) const = 0;
  virtual Examples select(std::span<const int64_t> indices) const = 0;

  int64_t longest() const;
  /// Of the examples from `begin` to before `end`.
  int64_t tokens_in(int64_t begin, int64_t end) const;
  int64_t token_count() const { return tokens_in(0, size()); }

 protected:
  ~ExampleSource() = default;
};

/// Examples one after another in flat lists, which is also how they travel between ranks.
struct Examples final : ExampleSource {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  std::vector<int64_t> ends;
  std::vector<int64_t> ids;

  int64_t size() const override { return std::ssize(ends); }
  int64_t length_of(int64_t index) const override { return (*this)[index].length(); }
  ExampleView operator[](int64_t index) const;
  void add(const ExampleView& example);
  Examples select(std::span<const int64_t> indices) const override;

  int64_t targets() const;
};

}  // namespace pptrain
