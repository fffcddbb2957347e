// The primitives that portable kernels are written in, from whichever back end compiles this.
// A source defines CK_THREADS, CK_WAVE, CK_SHARED_BYTES, offset_t and index_t before it includes anything.
//
//   thread_index, block_index, uniform     where a thread is
//   barrier, wave_barrier                  meeting points that also order shared memory
//   load_global, store_global, Source      global memory; a Source reads zeros where told to
//   load_shared, store_shared              shared memory, by byte offset
//   copy_async, commit_copies, wait_copies global to shared memory past the registers (NVIDIA and the host)
//   load_matrices                          ldmatrix (NVIDIA and the host)
//   await_inputs                           called before a kernel first touches global memory
#pragma once

#if defined(__CUDACC_RTC__)
#include "nvidia.hpp"
#elif defined(__HIP__)
#include "amd.hpp"
#else
#include "host.hpp"
#endif

#if defined(__HIP__)
#define CK_INLINE __attribute__((always_inline))
#else
#define CK_INLINE
#endif

// The same value, but one that no compiler can lift out of a loop: what follows from it would fill the registers.
template <class T> DEVICE T afresh(T value) {
#if defined(__CUDACC_RTC__)
  asm volatile("" : "+r"(value));
#elif defined(__HIP__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Ends the products that made these sums. RDNA's compiler would put them off until after the next branch, and spill.
template <class Sums, int m, int n> DEVICE void settle([[maybe_unused]] const Sums (&sums)[m][n]) {
#if defined(__HIP__) && CK_WAVE == 32
  UNROLL for (int i = 0; i < m; ++i)
    UNROLL for (int j = 0; j < n; ++j) asm volatile("" ::"v"(sums[i][j][0]));
#endif
}

DEVICE int lane_index() { return u32(thread_index()) % CK_WAVE; }
DEVICE int wave_index() { return uniform(u32(thread_index()) / CK_WAVE); }
