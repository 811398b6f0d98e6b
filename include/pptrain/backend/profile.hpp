#pragma once

// Where a device's time goes. The code that starts operations labels them, and a Profile times what is labelled.

#include <map>

#include "pptrain/backend/backend.hpp"

namespace pptrain {

namespace labels {
inline constexpr std::string_view frozen_matmul = "frozen matmuls";
inline constexpr std::string_view int8_matmul = "frozen matmuls in int8";
inline constexpr std::string_view dequantize = "dequantize weights";
inline constexpr std::string_view quantize_input = "quantize inputs";
inline constexpr std::string_view epilogue = "epilogues";
inline constexpr std::string_view lora = "LoRA";
inline constexpr std::string_view norm = "norms";
inline constexpr std::string_view rope = "RoPE";
inline constexpr std::string_view attention = "attention";
inline constexpr std::string_view attention_backward = "attention backward";
inline constexpr std::string_view gate = "gates";
inline constexpr std::string_view head = "head";
inline constexpr std::string_view loss = "loss";
inline constexpr std::string_view optimizer = "AdamW";
}  // namespace labels

/// A forward or backward pass, from the arrival of its input to its end, in seconds.
struct TimedPass {
  std::string name;
  double begin = 0;
  double end = 0;
};

struct LabelTime {
  int64_t calls = 0;
  double seconds = 0;  ///< not counting nested scopes
};

/// Times a backend's work for as long as it lives. Its results wait for the device.
class Profile {
 public:
  /// Timing each operation costs time of its own, which the passes then include.
  enum class Detail : uint8_t { passes, operations };

  Profile(Backend& backend, Detail detail);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile() { backend_.profile = nullptr; }

  /// Counted from the profile's start.
  std::vector<TimedPass> passes() const;
  std::map<std::string, LabelTime> operations() const;

 private:
  friend class PassScope;
  friend class ProfileScope;

  struct Span {
    std::string name;
    Timestamp begin;
    Timestamp end;
  };
  /// A scope's start, or with an empty label the end of the innermost one.
  struct Mark {
    std::string_view label;
    Timestamp time;
  };

  Backend& backend_;
  Detail detail_;
  Timestamp start_;
  std::vector<Span> passes_;
  std::vector<Mark> marks_;
};

/// Names one pass, also for Nsight.
class PassScope {
 public:
  PassScope(Backend& backend, const std::string& name);
  PassScope(const PassScope&) = delete;
  PassScope& operator=(const PassScope&) = delete;
  ~PassScope() noexcept(false);

 private:
  Backend& backend_;
};

/// Labels the operations that start while it lives. Scopes nest. As a temporary it labels one call:
/// `ProfileScope(backend, labels::norm)->normalize(...)`.
class ProfileScope {
 public:
  ProfileScope(Backend& backend, std::string_view label) : backend_(backend) { mark(label); }
  ProfileScope(const ProfileScope&) = delete;
  ProfileScope& operator=(const ProfileScope&) = delete;
  ~ProfileScope() noexcept(false) { mark({}); }

  Backend* operator->() const { return &backend_; }

 private:
  void mark(std::string_view label) const;

  Backend& backend_;
};

}  // namespace pptrain
