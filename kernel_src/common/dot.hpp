// Multiplies a wave's fragments without matrix cores. It has the interface of `MmaOp` (common/mma.hpp), with one
// accumulator for each lane and eight lanes to a row. The elements of a 32-bit word (CK's K1) feed one packed dot
// product where the target has one.
#pragma once

#include "core/functions.hpp"

enum DotInstruction { NoDot, Fdot2, Fdot2Bf16, Sdot4, Sudot4, Udot4, Dp4a, Dp4aUnsigned };

template <DotInstruction instruction, class Element> DEVICE AccumulatorOf<Element> dot(u32 a, u32 b, AccumulatorOf<Element> sum) {
#if defined(__HIP__)
  using Halves = NativeVector<_Float16, 2>;
  using Shorts = NativeVector<short, 2>;
  if constexpr (instruction == Fdot2) return __builtin_amdgcn_fdot2(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, false);
  if constexpr (instruction == Fdot2Bf16) return __builtin_amdgcn_fdot2_f32_bf16(bit_cast<Shorts>(a), bit_cast<Shorts>(b), sum, false);
  if constexpr (instruction == Sdot4) return __builtin_amdgcn_sdot4(a, b, sum, false);
  if constexpr (instruction == Sudot4) return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
  if constexpr (instruction == Udot4) return __builtin_amdgcn_udot4(a, b, sum, false);
#elif defined(__CUDACC_RTC__)
  if constexpr (instruction == Dp4a) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  if constexpr (instruction == Dp4aUnsigned) asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#endif
  return sum;
}

template <class Element, DotInstruction instruction> struct DotOp {
  using Accumulator = AccumulatorOf<Element>;
  static constexpr int cols = 8, rows = CK_WAVE / cols, accumulators = 1, groups = 1, run = 1, instructions = 4;
  static constexpr int elements = 16 / sizeof(Element);
  static constexpr bool by_ldmatrix = false;
  using Fragment = Pack<Element, elements>;
  using Accumulators = Accumulator[1];

  static DEVICE int a_line(int lane) { return lane / cols; }
  static DEVICE int b_line(int lane) { return lane % cols; }
  static DEVICE int b_lane(int lane) { return lane; }
  static DEVICE int chunk(int) { return 0; }
  static DEVICE int accumulator_row(int lane, int) { return a_line(lane); }
  static DEVICE int accumulator_col(int lane, int) { return b_line(lane); }
  static DEVICE Fragment prepare(const Fragment& fragment) { return fragment; }

  static DEVICE Accumulator operand(const Fragment& fragment, int e) {
#if defined(CK_HOST)
    if constexpr (instruction != NoDot) return as_hardware_operand<Element>(fragment[e]);
#endif
    return fragment[e];
  }

  template <int m, int n> static DEVICE void multiply(Accumulators (&acc)[m][n], const Fragment (&a)[m], const Fragment (&b)[n]) {
#if !defined(CK_HOST)
    if constexpr (instruction != NoDot) {
      UNROLL for (int w = 0; w < 4; ++w)
        UNROLL for (int i = 0; i < m; ++i)
          UNROLL for (int j = 0; j < n; ++j) acc[i][j][0] = dot<instruction, Element>(a[i].word[w], b[j].word[w], acc[i][j][0]);
      return;
    }
#endif
    UNROLL for (int e = 0; e < elements; ++e) {
      Accumulator column[n];
      UNROLL for (int j = 0; j < n; ++j) column[j] = operand(b[j], e);
      UNROLL for (int i = 0; i < m; ++i) {
        const Accumulator x = operand(a[i], e);
        UNROLL for (int j = 0; j < n; ++j) {
          if constexpr (is_same_v<Accumulator, int>) acc[i][j][0] = fn::add(acc[i][j][0], x * column[j]);
          else acc[i][j][0] = native::fma(x, column[j], acc[i][j][0]);
        }
      }
#if defined(__HIP__)
      // Left alone, the compiler widens all elements before the first FMA, and runs out of registers.
      if constexpr (sizeof(Element) < 4) {
        UNROLL for (int i = 0; i < m; ++i)
          UNROLL for (int j = 0; j < n; ++j) asm volatile("" : "+v"(acc[i][j][0]));
        __builtin_amdgcn_sched_barrier(0);
      }
#endif
    }
  }
};
