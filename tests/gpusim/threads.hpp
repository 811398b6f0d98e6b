#pragma once

// A kernel's threads are fibers. Each warp runs as far as it can before the next starts, in random order, which
// exposes a missing barrier far more surely than taking turns does.

#include <vector_types.h>

#include <array>
#include <functional>
#include <optional>

#include "fault.hpp"

extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

namespace gpusim {

constexpr int lanes = 32;

/// Faults on what the smallest supported card would refuse.
void check_launch_limits(dim3 blocks, unsigned threads, size_t shared_bytes);
void run_grid(dim3 blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel);

// The rest is for the running thread.

void wait_at_barrier();

/// Gets what each lane passed to `join_warp`.
using WarpOperation = void (*)(const std::array<void*, lanes>&);
/// Returns once all lanes have called it with the same operation, and that has run.
void join_warp(WarpOperation operation, void* operands);
uint32_t largest_in_warp(uint32_t value);

void* shared_block();
void require_shared_vector(const void* address, int bytes = 16);
/// Without a source, it brings zeros.
void start_async_copy(void* shared, std::optional<const void*> global, int bytes = 16);
void commit_async_copies();
/// Of all committed groups but the latest `pending`.
void finish_async_copies(int pending);

}  // namespace gpusim
