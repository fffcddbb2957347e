// The primitives that portable kernels are written in, from whichever back end compiles this.
// A source defines CK_THREADS, CK_WAVE, CK_SHARED_BYTES, offset_t and index_t before it includes anything.
//
//   thread_index, block_index, wave_uniform   where a thread is
//   barrier, wave_barrier                     barriers for a block and for a wave, which also order shared memory
//   load_global, store_global, GlobalReader   global memory; a GlobalReader gives zeros for loads that are masked off
//   load_shared, store_shared                 shared memory (LDS), by byte offset
//   load_shared_transposed                    ds_read_b64_tr, on gfx950 and the host
//   permute_bytes                             four bytes out of two words, as v_perm_b32 selects them
//   cp_async and its groups, ldmatrix         as in PTX, on NVIDIA and the host
//   grid_dependency_wait_and_launch           called before a kernel first touches global memory
//
// "Wave" stands for AMD's wavefront and NVIDIA's warp alike.
#pragma once

#if defined(__CUDACC_RTC__)
#include "arch/nvidia.hpp"
#elif defined(__HIP__)
#include "arch/amd.hpp"
#else
#include "arch/host/host.hpp"
#endif

#if !defined(__CUDACC_RTC__)
DEVICE void prefetch_l2(const void*) {}

template <int bytes> DEVICE void store_global_if(bool valid, void* to, const Words<bytes>& v) {
  if (valid) store_global<bytes>(to, v);
}
#endif

// Declared so that portable code can name it in branches that only gfx950's configurations take.
template <int element_bytes> DEVICE Words<8> load_shared_transposed(int at);

#if defined(__HIP__)
#define CK_INLINE __attribute__((always_inline))
#else
#define CK_INLINE
#endif

// Hides a value from the optimiser, which would otherwise hoist all that depends on it out of a loop and then spill.
template <class T> DEVICE T opaque(T value) {
#if defined(__CUDACC_RTC__)
  asm volatile("" : "+r"(value));
#elif defined(__HIP__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Makes the compiler issue the MMAs into these accumulators here. For RDNA it would sink them past the next branch,
// and spill their operands.
template <class Accumulators, int m, int n> DEVICE void fence_accumulators([[maybe_unused]] const Accumulators (&acc)[m][n]) {
#if defined(__HIP__) && CK_WAVE == 32
  UNROLL for (int i = 0; i < m; ++i)
    UNROLL for (int j = 0; j < n; ++j) asm volatile("" ::"v"(acc[i][j][0]));
#endif
}

DEVICE int lane_index() { return u32(thread_index()) % CK_WAVE; }
DEVICE int wave_index() { return wave_uniform(u32(thread_index()) / CK_WAVE); }
