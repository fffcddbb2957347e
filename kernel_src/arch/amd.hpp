// The primitives of arch/platform.hpp for hiprtc, without its built-in header.
#pragma once

#if __clang_major__ < 17
#error "ckbuilder needs the hiprtc of ROCm 6.0 or later: set ROCM_PATH to such a ROCm"
#endif

#define DEVICE __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(name, min_occupancy)                                                                   \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(CK_THREADS, CK_THREADS),                \
                            amdgpu_waves_per_eu((min_occupancy * CK_THREADS / CK_WAVE + 3) / 4))) void \
  name(const Parameters p)

#include "core/basics.hpp"

template <class T, int count> using NativeVector = T __attribute__((ext_vector_type(count)));
// The type that makes one access of this many bytes.
template <int bytes>
using Access = conditional_t<bytes == 1, u8, conditional_t<bytes == 2, u16, conditional_t<bytes == 4, u32, NativeVector<u32, bytes == 8 ? 2 : 4>>>>;

template <int bytes> DEVICE Words<bytes> to_words(Access<bytes> v) {
  if constexpr (bytes <= 4) return {v};
  else return bit_cast<Words<bytes>>(v);
}
template <int bytes> DEVICE Access<bytes> to_access(const Words<bytes>& v) {
  if constexpr (bytes <= 4) return v.word[0];
  else return bit_cast<Access<bytes>>(v);
}

DEVICE char* shared_memory() {
  __attribute__((shared, aligned(16))) static char memory[CK_SHARED_BYTES + !CK_SHARED_BYTES];
  return memory;
}

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_y() * grid_row + __builtin_amdgcn_workgroup_id_x(); }
DEVICE void grid_dependency_wait_and_launch() {}

// Moves a value that all lanes share to scalar registers, where arithmetic costs no vector instruction.
template <class T> DEVICE T wave_uniform(T value) {
  Words<sizeof(T)> v = bit_cast<Words<sizeof(T)>>(value);
  UNROLL for (u32& word : v.word) word = __builtin_amdgcn_readfirstlane(word);
  return bit_cast<T>(v);
}

// Waits for LDS alone, which leaves prefetched global loads in flight. It is spelled out, since on several
// generations the compiler's own fence or barrier waits for those too.
DEVICE void barrier() {
#if defined(__GFX12__)
  asm volatile("s_wait_dscnt 0\n s_barrier_signal -1\n s_barrier_wait -1" ::: "memory");
#else
  asm volatile("s_waitcnt lgkmcnt(0)\n s_barrier" ::: "memory");
#endif
}
DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#define CK_GLOBAL __attribute__((address_space(1)))
template <int bytes> DEVICE Words<bytes> load_global(const void* from) {
  return to_words<bytes>(*(const CK_GLOBAL Access<bytes>*)from);
}
template <int bytes> DEVICE void store_global(void* to, const Words<bytes>& v) {
  *(CK_GLOBAL Access<bytes>*)to = to_access<bytes>(v);
}
template <int bytes> DEVICE Words<bytes> load_shared(int at) {
  return to_words<bytes>(*reinterpret_cast<const Access<bytes>*>(shared_memory() + at));
}
template <int bytes> DEVICE void store_shared(int at, const Words<bytes>& v) {
  *reinterpret_cast<Access<bytes>*>(shared_memory() + at) = to_access<bytes>(v);
}

#if defined(__gfx950__)
#define CK_SHARED __attribute__((address_space(3)))
DEVICE CK_SHARED char* shared_pointer(int at) { return (CK_SHARED char*)shared_memory() + at; }

// Each 16 lanes name the 8-byte pieces of a matrix of 16 columns, row by row. Each receives one of its columns.
template <int element_bytes> DEVICE Words<8> load_shared_transposed(int at) {
  const auto from = shared_pointer(at);
  if constexpr (element_bytes == 2) return bit_cast<Words<8>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((CK_SHARED NativeVector<short, 4>*)from));
  else return bit_cast<Words<8>>(__builtin_amdgcn_ds_read_tr8_b64_v2i32((CK_SHARED NativeVector<int, 2>*)from));
}
#endif

// A tensor of 2 GB or more is beyond a buffer descriptor. Its masked loads read from these zeros, which needs no branch.
__attribute__((device, weak)) Words<16> ck_zeros;
template <class T, bool under_2gb> struct GlobalReader {
  const T* data;
  DEVICE explicit GlobalReader(const T* data) : data(data) {}
  template <int bytes> DEVICE Words<bytes> load(offset_t offset, bool valid) const {
    return load_global<bytes>(valid ? static_cast<const void*>(data + offset) : &ck_zeros);
  }
};

#if __has_builtin(__builtin_amdgcn_raw_buffer_load_b128)
template <int bytes> DEVICE Access<bytes> buffer_load(const void* base, u32 size, u32 at) {
  const auto buffer = __builtin_amdgcn_make_buffer_rsrc(const_cast<void*>(base), 0, size, CK_BUFFER_FLAGS);
  if constexpr (bytes == 16) return __builtin_amdgcn_raw_buffer_load_b128(buffer, at, 0, 0);
  else if constexpr (bytes == 8) return __builtin_amdgcn_raw_buffer_load_b64(buffer, at, 0, 0);
  else if constexpr (bytes == 4) return __builtin_amdgcn_raw_buffer_load_b32(buffer, at, 0, 0);
  else if constexpr (bytes == 2) return __builtin_amdgcn_raw_buffer_load_b16(buffer, at, 0, 0);
  else return __builtin_amdgcn_raw_buffer_load_b8(buffer, at, 0, 0);
}
#else
// Clang 17 and 18, which AMD ships up to ROCm 6.3, lack those builtins. They reach LLVM's intrinsics by name.
using BufferDescriptor = NativeVector<u32, 4>;
#define BUFFER_LOAD(bytes, type) \
  __attribute__((device)) Access<bytes> buffer_load_##bytes(BufferDescriptor, u32, int, int) __asm("llvm.amdgcn.raw.buffer.load." type)
BUFFER_LOAD(16, "v4i32");
BUFFER_LOAD(8, "v2i32");
BUFFER_LOAD(4, "i32");
BUFFER_LOAD(2, "i16");
BUFFER_LOAD(1, "i8");

template <int bytes> DEVICE Access<bytes> buffer_load(const void* base, u32 size, u32 at) {
  // The address has 48 bits. Above it lies the stride, which is zero.
  const BufferDescriptor buffer = {u32(u64(base)), u32(u64(base) >> 32) & 0xffff, size, CK_BUFFER_FLAGS};
  if constexpr (bytes == 16) return buffer_load_16(buffer, at, 0, 0);
  else if constexpr (bytes == 8) return buffer_load_8(buffer, at, 0, 0);
  else if constexpr (bytes == 4) return buffer_load_4(buffer, at, 0, 0);
  else if constexpr (bytes == 2) return buffer_load_2(buffer, at, 0, 0);
  else return buffer_load_1(buffer, at, 0, 0);
}
#endif

// The descriptor ends at 2 GB, and its range check turns a load from there into zeros.
template <class T> struct GlobalReader<T, true> {
  static constexpr u32 end = 1u << 31;
  const T* data;
  DEVICE explicit GlobalReader(const T* data) : data(wave_uniform(data)) {}
  template <int bytes> DEVICE Words<bytes> load(offset_t offset, bool valid) const {
    return to_words<bytes>(buffer_load<bytes>(data, end - 1, valid ? u32(offset) * u32(sizeof(T)) : end));
  }
};

// Declared so that portable code can name them in branches that AMD's configurations never take.
template <int bytes, int fetch_bytes = 128, bool bypasses_l1 = true> DEVICE void cp_async(int to, const void* from, bool valid);
template <bool transposed> DEVICE Words<16> ldmatrix(int at);
DEVICE void cp_async_commit_group() {}
template <int pending> DEVICE void cp_async_wait_group() {}

// Intrawave scheduling: orders the code since the last call as LDS reads and then LDS stores, each store followed by
// its share of the global loads that reuse its registers. All of these are spread evenly among the MMAs.
template <int mmas, int lds_reads, int lds_stores, int global_loads> DEVICE void interleave() {
  constexpr int mma = 0x008, global_load = 0x020, lds_read = 0x100, lds_store = 0x200;  // LLVM's scheduling masks
  constexpr int accesses = lds_reads + lds_stores + global_loads, refills = math::max(lds_stores + global_loads, 1);
  UNROLL for (int i = 0; i < accesses; ++i) {
    const int refill = i - lds_reads;
    const bool load_is_due = (refill + 1) * global_loads / refills > refill * global_loads / refills;
    if (refill < 0) __builtin_amdgcn_sched_group_barrier(lds_read, 1, 0);
    else if (!load_is_due) __builtin_amdgcn_sched_group_barrier(lds_store, 1, 0);
    else __builtin_amdgcn_sched_group_barrier(global_load, 1, 0);
    UNROLL for (int j = i * mmas / accesses; j < (i + 1) * mmas / accesses; ++j) __builtin_amdgcn_sched_group_barrier(mma, 1, 0);
  }
  __builtin_amdgcn_sched_barrier(0);
}

// Interwave scheduling: a wave issues its MMAs in one cluster at raised priority, while its neighbour on the SIMD loads.
DEVICE void raise_wave_priority() {
  __builtin_amdgcn_sched_barrier(0);
  __builtin_amdgcn_s_setprio(1);
}
DEVICE void lower_wave_priority() {
  __builtin_amdgcn_s_setprio(0);
  __builtin_amdgcn_sched_barrier(0);
}

DEVICE u32 permute_bytes(u32 high, u32 low, u32 selector) { return __builtin_amdgcn_perm(high, low, selector); }

DEVICE u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
DEVICE u64 multiply_high(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

namespace native {
DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float exp(float x) { return __builtin_expf(x); }
DEVICE float log(float x) { return __builtin_logf(x); }
DEVICE float sqrt(float x) { return __builtin_sqrtf(x); }
DEVICE float rsqrt(float x) { return 1.0f / sqrt(x); }
DEVICE float rint(float x) { return __builtin_rintf(x); }
DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
DEVICE double rint(double x) { return __builtin_rint(x); }
}  // namespace native
