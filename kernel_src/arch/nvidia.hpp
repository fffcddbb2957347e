// The primitives of arch/platform.hpp for NVRTC.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(name, min_occupancy)                                       \
  extern "C" __global__ void __launch_bounds__(CK_THREADS, min_occupancy) \
      name(const __grid_constant__ Parameters p)

#include "core/basics.hpp"

extern __shared__ __align__(1024) char shared_memory[];

DEVICE int thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.y * grid_row + blockIdx.x; }
template <class T> DEVICE T wave_uniform(T value) { return value; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void wave_barrier() { __syncwarp(); }

// Programmatic dependent launch, from sm_90 on: a kernel may start before the stream's previous one has ended. This
// waits for that kernel's results, and then lets the next kernel start in its turn.
DEVICE void grid_dependency_wait_and_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The type that makes one access of this many bytes.
template <int bytes>
using Access = conditional_t<bytes == 1, u8, conditional_t<bytes == 2, u16, conditional_t<bytes == 4, u32, conditional_t<bytes == 8, uint2, uint4>>>>;

template <int bytes> DEVICE Words<bytes> load_words(const void* from) {
  const auto v = *static_cast<const Access<bytes>*>(from);
  if constexpr (bytes == 16) return {v.x, v.y, v.z, v.w};
  else if constexpr (bytes == 8) return {v.x, v.y};
  else return {v};
}

template <int bytes> DEVICE void store_words(void* to, const Words<bytes>& v) {
  if constexpr (bytes == 16) *static_cast<uint4*>(to) = make_uint4(v.word[0], v.word[1], v.word[2], v.word[3]);
  else if constexpr (bytes == 8) *static_cast<uint2*>(to) = make_uint2(v.word[0], v.word[1]);
  else *static_cast<Access<bytes>*>(to) = v.word[0];
}

template <int bytes> DEVICE Words<bytes> load_global(const void* from) { return load_words<bytes>(from); }
template <int bytes> DEVICE void store_global(void* to, const Words<bytes>& v) { store_words<bytes>(to, v); }

// A predicated store. Given a branch, the compiler would sink into it all that leads to the value, where it could no
// longer interleave with other work.
template <int bytes> DEVICE void store_global_if(bool valid, void* to, const Words<bytes>& v) {
#define CK_STORE_IF(instruction, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction "; }" ::"r"(u32(valid)), "l"(to), __VA_ARGS__)
  if constexpr (bytes == 16) CK_STORE_IF("st.global.v4.b32 [%1], {%2, %3, %4, %5}", "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3]));
  else if constexpr (bytes == 8) CK_STORE_IF("st.global.v2.b32 [%1], {%2, %3}", "r"(v.word[0]), "r"(v.word[1]));
  else if constexpr (bytes == 4) CK_STORE_IF("st.global.b32 [%1], %2", "r"(v.word[0]));
  else if constexpr (bytes == 2) CK_STORE_IF("st.global.b16 [%1], %2", "h"(u16(v.word[0])));
  else if (valid) store_global<bytes>(to, v);
}

template <int bytes> DEVICE Words<bytes> load_shared(int at) { return load_words<bytes>(shared_memory + at); }
template <int bytes> DEVICE void store_shared(int at, const Words<bytes>& v) { store_words<bytes>(shared_memory + at, v); }
DEVICE u32 shared_address(int at) { return u32(__cvta_generic_to_shared(shared_memory)) + at; }

template <class T, bool> struct GlobalReader {
  const T* data;
  DEVICE explicit GlobalReader(const T* data) : data(data) {}
  template <int bytes> DEVICE Words<bytes> load(offset_t offset, bool valid) const {
    return valid ? load_global<bytes>(data + offset) : Words<bytes>{};
  }
};

// A copy that is not `valid` reads nothing and writes zeros. Only one of 16 bytes can bypass L1. If that one
// misses L2, it fetches `fetch_bytes`.
template <int bytes, int fetch_bytes = 128, bool bypasses_l1 = true> DEVICE void cp_async(int to, const void* from, bool valid) {
  if constexpr (bytes == 16 && bypasses_l1 && fetch_bytes == 256)
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0));
  else if constexpr (bytes == 16 && bypasses_l1)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(bytes),
                 "r"(valid ? bytes : 0));
}
DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> DEVICE void cp_async_wait_group() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }

template <bool transposed> DEVICE Words<16> ldmatrix(int at) {
  Words<16> v;
#define CK_LDMATRIX(suffix)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])         \
               : "r"(shared_address(at))                                                    \
               : "memory")
  if constexpr (transposed) CK_LDMATRIX(".trans");
  else CK_LDMATRIX("");
  return v;
}

// NVIDIA's warps have no priorities.
DEVICE void raise_wave_priority() {}
DEVICE void lower_wave_priority() {}

DEVICE u32 permute_bytes(u32 high, u32 low, u32 selector) {
  // PTX has four bits for each byte's number, where the selector has eight.
  return __byte_perm(low, high, __byte_perm(selector | selector >> 4, 0, 0x4420));
}

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
DEVICE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }

namespace native {
DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float exp(float x) { return __expf(x); }
DEVICE float log(float x) { return logf(x); }
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float rsqrt(float x) { return rsqrtf(x); }
DEVICE float rint(float x) { return rintf(x); }
DEVICE float reciprocal(float x) { return __fdividef(1.0f, x); }
DEVICE double fma(double a, double b, double c) { return ::fma(a, b, c); }
DEVICE double rint(double x) { return ::rint(x); }
}  // namespace native
