#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace pptrain {

/// XXH3 with 128 bits. It tells contents apart and finds damage; it is no defence against forgery.
class Digest {
 public:
  Digest();

  Digest& add(std::span<const std::byte> bytes);
  Digest& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }
  template <class Number>
  Digest& add_number(Number value) {
    return add(std::as_bytes(std::span(&value, 1)));
  }
  /// As `xxh128sum` prints it.
  std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace pptrain
