#pragma once

#include <cstdint>

// Marks arithmetic that the host and the CUDA kernels share.
#ifdef __CUDACC__
#define PPTRAIN_SHARED __host__ __device__ inline
#else
#define PPTRAIN_SHARED inline
#endif

namespace pptrain {

inline constexpr int64_t kibibyte = 1024;
inline constexpr int64_t mebibyte = 1024 * kibibyte;
inline constexpr int64_t gibibyte = 1024 * mebibyte;

/// The label of a token that is not trained, as in Hugging Face's libraries.
inline constexpr int32_t ignored_label = -100;

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }
/// The size of the fewest parts of at most `most`, a multiple like them, such that the last part is large too.
constexpr int64_t even_share(int64_t total, int64_t most, int64_t multiple) {
  return round_up(divide_up(total, divide_up(total, most)), multiple);
}

}  // namespace pptrain
