#pragma once

// cuBLASLt and NCCL are loaded at their first use, so that one binary also starts where they are missing.

#include <cstdint>

namespace pptrain::cuda {

enum class Library : uint8_t { cublas_lt, nccl };

/// As ncclGetVersion counts. Before 2.26, a second non-blocking communicator can crash, and all ranks can open GPU 0.
inline constexpr int oldest_nccl = 22600;

/// Takes the first library that is new enough, or else the newest. Refuses if the library cannot be found.
void* find_function(Library library, const char* name);

}  // namespace pptrain::cuda

#define PPTRAIN_NVIDIA(library, function)                                                                  \
  ([] {                                                                                                    \
    static void* const address = pptrain::cuda::find_function(pptrain::cuda::Library::library, #function); \
    return reinterpret_cast<decltype(&(function))>(address);                                               \
  }())
