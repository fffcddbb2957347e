// The primitives of arch/platform.hpp on the CPU. They are as strict as a GPU: a misaligned access fails, and an
// asynchronous copy lands only when it is waited for.
#pragma once

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define CK_HOST 1
#define KERNEL(name, min_occupancy)                                                                        \
  static void kernel_body(const Parameters& p);                                                              \
  extern "C" __attribute__((visibility("default"))) int name(const void* bytes, long first, long end, int order, \
                                                             long blocks, char* message) {                   \
    Parameters p;                                                                                            \
    __builtin_memcpy(&p, bytes, sizeof p);                                                                   \
    const auto kernel = [](const void* q) { kernel_body(*static_cast<const Parameters*>(q)); };              \
    return run_clusters({kernel, &p, blocks, message}, first, end, order);                                   \
  }                                                                                                          \
  static void kernel_body(const Parameters& p)

#include "core/basics.hpp"
#include "arch/host/fibers.hpp"

// Tests define this to watch shared memory traffic.
#ifndef CK_ON_SHARED_ACCESS
#define CK_ON_SHARED_ACCESS(at, bytes, is_store)
#endif

DEVICE int thread_index() { return this_block->running->index; }
DEVICE u32 block_index() { return this_block->index; }
template <class T> DEVICE T wave_uniform(T value) { return value; }
DEVICE void grid_dependency_wait_and_launch() { this_block->running->has_waited_for_grid = true; }

DEVICE Wave& this_wave() { return this_block->wave[thread_index() / CK_WAVE]; }
DEVICE void barrier() { meet(this_block->meeting, CK_THREADS, [] {}); }
DEVICE void wave_barrier() { meet(this_wave().meeting, CK_WAVE, [] {}); }

template <int bytes> DEVICE Words<bytes> load_global(const void* from) {
  require(reinterpret_cast<u64>(from) % bytes == 0, "a load is misaligned");
  Words<bytes> v{};
  __builtin_memcpy(&v, from, bytes);
  return v;
}
template <int bytes> DEVICE void store_global(void* to, const Words<bytes>& v) {
  require(reinterpret_cast<u64>(to) % bytes == 0, "a store is misaligned");
  __builtin_memcpy(to, &v, bytes);
}

DEVICE char* checked_shared(int at, int bytes) {
  require(at >= 0 && at + bytes <= CK_SHARED_BYTES, "an access lies outside shared memory");
  return this_block->shared + at;
}
template <int bytes> DEVICE Words<bytes> load_shared(int at) {
  CK_ON_SHARED_ACCESS(at, bytes, false);
  return load_global<bytes>(checked_shared(at, bytes));
}
template <int bytes> DEVICE void store_shared(int at, const Words<bytes>& v) {
  CK_ON_SHARED_ACCESS(at, bytes, true);
  this_block->running->unfenced.include(at, bytes);
  store_global<bytes>(checked_shared(at, bytes), v);
}

template <class T, bool under_2gb> struct GlobalReader {
  const T* data;
  explicit GlobalReader(const T* data) : data(data) {}
  template <int bytes> Words<bytes> load(offset_t offset, bool valid) const {
    require(this_block->running->has_waited_for_grid, "an array is read before grid_dependency_wait_and_launch");
    if (!valid) return {};
    require(!under_2gb || u64(offset) * sizeof(T) + bytes < 1ull << 31, "a buffer load reaches past 2 GB");
    return load_global<bytes>(data + offset);
  }
};

template <int bytes, int fetch_bytes = 128, bool bypasses_l1 = true> DEVICE void cp_async(int to, const void* from, bool valid) {
  Fiber& self = *this_block->running;
  require(to % bytes == 0 && (!valid || reinterpret_cast<u64>(from) % bytes == 0), "an asynchronous copy is misaligned");
  require(self.copy_count < int(sizeof self.copies / sizeof(PendingCopy)), "too many asynchronous copies are in flight");
  __builtin_memset(checked_shared(to, bytes), 0xff, bytes);
  self.copies[self.copy_count++] = {to, bytes, self.copy_groups, valid ? from : nullptr};
}
DEVICE void cp_async_commit_group() { ++this_block->running->copy_groups; }
template <class Predicate> DEVICE void land_copies(Fiber& self, Predicate is_due) {
  int kept = 0;
  for (int i = 0; i < self.copy_count; ++i) {
    const PendingCopy copy = self.copies[i];
    if (!is_due(copy.group)) self.copies[kept++] = copy;
    else if (copy.from) __builtin_memcpy(this_block->shared + copy.to, copy.from, copy.bytes);
    else __builtin_memset(this_block->shared + copy.to, 0, copy.bytes);
  }
  self.copy_count = kept;
}
template <int pending> DEVICE void cp_async_wait_group() {
  Fiber& self = *this_block->running;
  land_copies(self, [&](int group) { return group < self.copy_groups - pending; });
}

// ldmatrix: lanes 8m to 8m + 7 name the rows of matrix m, and each lane receives two elements of each matrix.
template <bool transposed> DEVICE Words<16> ldmatrix(int at) {
  Wave& wave = this_wave();
  const int lane = thread_index() % CK_WAVE;
  reinterpret_cast<Words<16>*>(wave.in)[lane] = load_shared<16>(at);
  meet(wave.meeting, CK_WAVE, [&] { __builtin_memcpy(wave.out, wave.in, 32 * 16); });
  const auto& matrices = *reinterpret_cast<const u16(*)[4][8][8]>(wave.out);
  Words<16> v{};
  for (int m = 0; m < 4; ++m)
    for (int e = 0; e < 2; ++e) {
      const int row = lane / 4, col = lane % 4 * 2 + e;
      v.word[m] |= u32(transposed ? matrices[m][col][row] : matrices[m][row][col]) << 16 * e;
    }
  return v;
}

// ds_read_b64_tr: each 16 lanes name the 8-byte pieces of a matrix of 16 columns, and each receives one column.
template <int element_bytes> DEVICE Words<8> load_shared_transposed(int at) {
  Wave& wave = this_wave();
  const int lane = thread_index() % CK_WAVE;
  reinterpret_cast<Words<8>*>(wave.in)[lane] = load_shared<8>(at);
  meet(wave.meeting, CK_WAVE, [&] { __builtin_memcpy(wave.out, wave.in, CK_WAVE * 8); });
  const auto& matrices = *reinterpret_cast<const char(*)[CK_WAVE / 16][8 / element_bytes][16][element_bytes]>(wave.out);
  char column[8];
  for (int row = 0; row < 8 / element_bytes; ++row)
    __builtin_memcpy(column + row * element_bytes, matrices[lane / 16][row][lane % 16], element_bytes);
  return bit_cast<Words<8>>(column);
}

DEVICE void raise_wave_priority() {}
DEVICE void lower_wave_priority() {}

// v_perm_b32: each byte of the selector names a byte of `low` (0 to 3) or `high` (4 to 7), or zero (12).
DEVICE u32 permute_bytes(u32 high, u32 low, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 32; i += 8)
    if (const u32 byte = selector >> i & 0xff; byte != 12) result |= u32((u64(high) << 32 | low) >> 8 * byte & 0xff) << i;
  return result;
}

DEVICE u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
DEVICE u64 multiply_high(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

namespace native {
DEVICE float fma(float a, float b, float c) { return a * b + c; }
DEVICE float exp(float x) { return __builtin_expf(x); }
DEVICE float log(float x) { return __builtin_logf(x); }
DEVICE float sqrt(float x) { return __builtin_sqrtf(x); }
DEVICE float rsqrt(float x) { return 1.0f / sqrt(x); }
DEVICE float rint(float x) { return __builtin_rintf(x); }
DEVICE float reciprocal(float x) { return 1.0f / x; }
DEVICE double fma(double a, double b, double c) { return a * b + c; }
DEVICE double rint(double x) { return __builtin_rint(x); }
}  // namespace native
