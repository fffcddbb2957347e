// The host's model of wgmma, whose operands are in shared memory. A may be in registers instead.
//
// A wgmma reads its operands and writes its accumulators only in the wait that covers its group. Each warp does its own
// 16 rows then, because wgmma.wait_group says nothing about the warpgroup's other warps.
#pragma once

#include "arch/host/cluster.hpp"

// A matrix descriptor, decoded. A row is an index of M in A, or of N in B. With W the swizzle's width, the bytes of an
// element lie at these offsets from `start` before the swizzle, where r and k count rows and elements of K:
//
//   K-major    r / 8 * stride + r % 8 * W + k * size
//   MN-major   r * size / W * leading + r * size % W + k / 8 * stride + k % 8 * W
template <class Element, bool is_k_major> struct SharedMatrix {
  static constexpr int size = sizeof(Element), depth = 32 / size, per_chunk = 16 / size;
  static_assert(is_k_major || size == 2, "wgmma transposes only 16-bit operands");
  int start, leading, stride, swizzle_bytes;

  explicit SharedMatrix(u64 descriptor)
      : start(int(descriptor & 0x3fff) * 16 - int(reserved_shared_bytes)),
        leading(int(descriptor >> 16 & 0x3fff) * 16),
        stride(int(descriptor >> 32 & 0x3fff) * 16),
        swizzle_bytes(256 >> (descriptor >> 62)) {
    require(descriptor >> 62 != 0, "matrix descriptors without a swizzle are not modelled");
    require((descriptor & ~0xc0003fff3fff3fffull) == 0, "a matrix descriptor has a base offset, or a field that overflows");
  }

  int offset(int row, int k) const {
    if (is_k_major) return start + row / 8 * stride + row % 8 * swizzle_bytes + k * size;
    return start + row * size / swizzle_bytes * leading + row * size % swizzle_bytes + k / 8 * stride + k % 8 * swizzle_bytes;
  }

  // tf32 ignores the low 13 bits of an fp32. An int8 is exact as a float, and so is a sum of 32 products of them.
  static float value(const char* element) {
    u32 bits = 0;
    __builtin_memcpy(&bits, element, size);
    return float(widen<Element>(size == 4 ? bits & ~0x1fffu : bits));
  }

  template <int rows> void read(int first_row, float (&values)[depth][rows]) const {
    const char* shared = this_block->shared;
    for (int row = 0; row < rows; row += is_k_major ? 1 : per_chunk)
      for (int k = 0; k < depth; k += is_k_major ? per_chunk : 1) {
        const int at = swizzled(offset(first_row + row, k), swizzle_bytes);
        require(at >= 0 && at + 16 <= CK_SHARED_BYTES, "a wgmma reads outside shared memory");
        for (int e = 0; e < per_chunk; ++e) (is_k_major ? values[k + e][row] : values[k][row + e]) = value(shared + at + e * size);
      }
  }

  SharedRange span(int rows) const { return {start, offset(rows - 1, depth - 1) + size}; }
};

template <class Element, int cols, bool a_is_k_major, bool b_is_k_major> void execute_wgmma(const Wgmma& wgmma, int first_row) {
  constexpr int depth = 32 / sizeof(Element), per_word = 4 / sizeof(Element);
  struct Operands { float a[depth][16], b[depth][cols]; };
  static_assert(sizeof(Operands) <= sizeof(Wave::in));
  Operands& in = *reinterpret_cast<Operands*>(this_wave().in);
  if (wgmma.fragments[0]) {
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i)
        for (int e = 0; e < per_word; ++e) {
          const char* element = reinterpret_cast<const char*>(wgmma.fragments[lane] + i) + e * sizeof(Element);
          in.a[(lane % 4 + i / 2 * 4) * per_word + e][lane / 4 + i % 2 * 8] = SharedMatrix<Element, true>::value(element);
        }
  } else {
    SharedMatrix<Element, a_is_k_major>(wgmma.a).read(first_row, in.a);
  }
  SharedMatrix<Element, b_is_k_major>(wgmma.b).read(0, in.b);
  for (int row = 0; row < 16; ++row) {
    float products[cols] = {};
    for (int k = 0; k < depth; k += 4)
      for (int col = 0; col < cols; ++col)
        products[col] += (in.a[k][row] * in.b[k][col] + in.a[k + 1][row] * in.b[k + 1][col]) +
                         (in.a[k + 2][row] * in.b[k + 2][col] + in.a[k + 3][row] * in.b[k + 3][col]);
    // Of each 8 columns, lane 4r + c holds columns 2c and 2c + 1 of row r, and then those of row r + 8.
    for (int c = 0; c < 4; ++c) {
      auto* accumulators = static_cast<AccumulatorOf<Element>*>(wgmma.accumulators[row % 8 * 4 + c]) + row / 8 * 2;
      for (int j = 0; j < cols / 8; ++j)
        for (int e = 0; e < 2; ++e) {
          auto& accumulator = accumulators[4 * j + e];
          const float product = products[8 * j + 2 * c + e];
          if constexpr (is_same_v<Element, int8>) accumulator = int(u32(wgmma.accumulates ? accumulator : 0) + u32(int(product)));
          else accumulator = wgmma.accumulates ? accumulator + product : product;
          // The fp8 instruction keeps 13 bits of fraction. The hardware also truncates each product, which this omits.
          if constexpr (is_same_v<Element, fp8_ocp>) accumulator = bit_cast<float>(bit_cast<u32>(accumulator) & ~0x3ffu);
        }
    }
  }
}

DEVICE WgmmaQueue& wgmma_queue() { return async_state().wgmmas[wave_index()]; }

// The first lane to get here queues the instruction, and each lane adds its registers.
template <class Element, int cols, bool a_is_k_major, bool b_is_k_major>
MODEL void wgmma_async(AccumulatorOf<Element>* accumulators, u64 a, u64 b, bool accumulates, const int* fragment = nullptr) {
  static_assert(cols >= 8 && cols <= 256 && cols % (is_same_v<Element, int8> && cols > 24 ? 16 : 8) == 0, "wgmma has no such shape");
  AsyncState::Thread& self = thread_state();
  WgmmaQueue& queue = wgmma_queue();
  require(self.has_wgmma_fence, "a wgmma follows an access to accumulators with no wgmma.fence between");
  require(self.wgmmas - queue.completed < queue.capacity, "too many wgmmas are in flight");
  Wgmma& wgmma = queue.ring[self.wgmmas % queue.capacity];
  if (self.wgmmas++ == queue.issued) {
    ++queue.issued;
    wgmma = {execute_wgmma<Element, cols, a_is_k_major, b_is_k_major>, a, b, accumulates, self.wgmma_groups};
    if (!fragment) require_proxy_fence(SharedMatrix<Element, a_is_k_major>(a).span(64));
    require_proxy_fence(SharedMatrix<Element, b_is_k_major>(b).span(cols));
  }
  require(wgmma.a == a && wgmma.b == b && wgmma.accumulates == accumulates, "the lanes of a warp issue different wgmmas");
  wgmma.accumulators[lane_index()] = accumulators;
  wgmma.fragments[lane_index()] = fragment;
}

template <class Element, int cols, bool a_is_k_major, bool b_is_k_major>
DEVICE void wgmma_async(AccumulatorOf<Element>* accumulators, const int* fragment, u64 b, bool accumulates) {
  wgmma_async<Element, cols, true, b_is_k_major>(accumulators, 0, b, accumulates, fragment);
}

DEVICE void warpgroup_arrive() { thread_state().has_wgmma_fence = true; }
DEVICE void warpgroup_commit_batch() { ++thread_state().wgmma_groups; }

MODEL void complete_wgmmas_before(int group) {
  meet(this_wave().meeting, 32, [&] {
    for (WgmmaQueue& queue = wgmma_queue(); queue.completed < queue.issued; ++queue.completed) {
      const Wgmma& wgmma = queue.ring[queue.completed % queue.capacity];
      if (wgmma.group >= group) break;
      for (const void* accumulators : wgmma.accumulators) require(accumulators, "only some lanes of a warp issue a wgmma");
      wgmma.execute(wgmma, wave_index() % 4 * 16);
    }
  });
}
template <int pending> DEVICE void warpgroup_wait() { complete_wgmmas_before(thread_state().wgmma_groups - pending); }

// A kernel fences an accumulator before it reads it, which is where the model can check that no wgmma still writes it.
template <class Accumulator> MODEL void warpgroup_fence_operand(Accumulator& accumulator) {
  AsyncState& state = async_state();
  AsyncState::Thread& self = state.threads[thread_index()];
  const WgmmaQueue& queue = state.wgmmas[wave_index()];
  self.has_wgmma_fence = false;
  for (int i = queue.completed; i < self.wgmmas; ++i)
    require(queue.ring[i % queue.capacity].accumulators[lane_index()] != &accumulator, "an accumulator is read while a wgmma writes it");
}
