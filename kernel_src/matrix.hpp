// Multiplies a wave's fragments on the matrix cores, or on the host's lane-by-lane model of them.
// The source names the instruction in CK_MATRIX_NAME and, for AMD, gives CK_MATRIX_WORD and CK_MATRIX_ARGUMENTS.
#pragma once

#include "functions.hpp"
#include "lanes.hpp"

// Fragments hold `Element`, and the instruction multiplies `Multiplied`, `depth` elements of K at a time. With
// `short_accumulator` the instruction keeps too few bits for a long sum, so each of its results is added in fp32.
template <class Lanes, class Element, int depth, bool tf32, class Multiplied = Element, bool short_accumulator = false>
struct MatrixCores : Lanes {
  using Sum = Wide<Element>;
  static constexpr int per_lane = depth / Lanes::groups;  // elements that one instruction takes from a lane
  static constexpr int elements = larger(per_lane, int(16 / sizeof(Element)));
  static constexpr int instructions = elements / per_lane;
  using Fragment = Pack<Element, elements>;
  using Sums = Sum[Lanes::sums];

  // Which k of one instruction element e of a lane's operand is.
  static DEVICE int k_index(int lane, int e) { return Lanes::template k<Element>(lane, e, per_lane); }

  // The hardware would truncate.
  static DEVICE Fragment prepare(Fragment fragment) {
    if constexpr (tf32) {
      UNROLL for (u32& word : fragment.word) {
#if defined(__CUDACC_RTC__)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
#else
        word = (word & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : (word + 0x1000) & ~0x1fffu;
#endif
      }
    }
    return fragment;
  }

  // Element e of a fragment as the float that is converted to `Multiplied`. bf16 takes the upper half of that float,
  // so it is first scaled up by about half a bf16 ulp. That rounds to within 2^-8 of the value in one instruction, and
  // leaves alone infinity, NaN and every value that bf16 holds.
  static DEVICE float unconverted(const Fragment& fragment, int e) {
    return same<Multiplied, bf16> ? fragment[e] * (1 + 3.0f / 1024) : fragment[e];
  }

#if defined(CK_HOST)
  // Element e of a fragment as the instruction sees it.
  static Sum multiplied(const Fragment& fragment, int e) {
    if constexpr (same<Multiplied, Element>) return as_hardware_operand<Element>(fragment[e]);
    else if constexpr (same<Multiplied, bf16>) return widen<bf16>(bit_cast<u32>(unconverted(fragment, e)) >> 16);
    else return fragment[e];
  }

  template <int m, int n> static void multiply(Sums (&sums)[m][n], const Fragment (&a)[m], const Fragment (&b)[n]) {
    constexpr int side = Lanes::rows, ks = depth * instructions, copies = CK_WAVE / side / Lanes::groups;
    struct Operands { Sum a[copies][ks][m * side], b[copies][ks][n * side]; };
    struct Product { fn::Wrapping<Sum> d[m * side][n * side]; };
    static_assert(sizeof(Operands) <= sizeof(Wave::in) && sizeof(Product) <= sizeof(Wave::out));
    Wave& wave = this_wave();
    Operands& in = *reinterpret_cast<Operands*>(wave.in);
    Product& out = *reinterpret_cast<Product*>(wave.out);
    const int lane = lane_index(), copy = lane / (CK_WAVE / copies);
    for (int e = 0; e < elements; ++e) {
      const int row = Lanes::row(lane, e % per_lane, per_lane);
      const int k = e / per_lane * depth + k_index(lane, e % per_lane);
      for (int i = 0; i < m; ++i) in.a[copy][k][i * side + row] = multiplied(a[i], e);
      for (int j = 0; j < n; ++j) in.b[copy][k][j * side + row] = multiplied(b[j], Lanes::b_element(e, per_lane));
    }
    meet(wave.meeting, CK_WAVE, [&] {
      // Lanes that must repeat others do so exactly.
      if (copies > 1) require(!__builtin_memcmp(in.a[0], in.a[copies - 1], sizeof in.a[0]), "lanes differ in their copies of A");
      if (copies > 1) require(!__builtin_memcmp(in.b[0], in.b[copies - 1], sizeof in.b[0]), "lanes differ in their copies of B");
      for (int row = 0; row < m * side; ++row) {
        fn::Wrapping<Sum> line[n * side] = {};
        for (int k = 0; k < ks; k += 2)
          for (int col = 0; col < n * side; ++col)
            line[col] += in.a[0][k][row] * in.b[0][k][col] + in.a[0][k + 1][row] * in.b[0][k + 1][col];
        __builtin_memcpy(out.d[row], line, sizeof line);
      }
    });
    for (int r = 0; r < Lanes::sums; ++r) {
      const int row = Lanes::sum_row(lane, r), col = Lanes::sum_col(lane, r);
      for (int i = 0; i < m; ++i)
        for (int j = 0; j < n; ++j) sums[i][j][r] += out.d[i * side + row][j * side + col];
    }
  }
#else
  template <int m, int n> static DEVICE void multiply(Sums (&sums)[m][n], const Fragment (&a)[m], const Fragment (&b)[n]) {
    UNROLL for (int part = 0; part < instructions; ++part)
      UNROLL for (int i = 0; i < m; ++i)
        UNROLL for (int j = 0; j < n; ++j) issue(sums[i][j], a[i], b[j], part);
  }
#endif

#if defined(__CUDACC_RTC__)
#define CK_TEXT(...) #__VA_ARGS__
#define CK_MMA(kind, ...)                                                                                  \
  asm("mma.sync.aligned." CK_TEXT(__VA_ARGS__) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                                     \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[2 * half]), "r"(b.word[2 * half + 1]))
  // The operand of instruction `part`. fp8 takes two fp16 instructions, for the low and the high pair of each word.
  static DEVICE Words<16> operand(const Fragment& fragment, int part) {
    Words<16> words = fragment;
    if constexpr (!same<Multiplied, Element>) {
      UNROLL for (u32& word : words.word) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(u16(word >> 16 * part)));
    }
    return words;
  }

  static DEVICE void issue(Sums& sums, const Fragment& a_fragment, const Fragment& b_fragment, int part) {
    const Words<16> a = operand(a_fragment, part), b = operand(b_fragment, part);
    UNROLL for (int half = 0; half < 2; ++half) {
      Sum partial[4] = {};
      Sum* d = short_accumulator ? partial : sums + 4 * half;
      if constexpr (same<Sum, int>) CK_MMA("+r", CK_MATRIX_NAME);
      else CK_MMA("+f", CK_MATRIX_NAME);
      if constexpr (short_accumulator) {
        UNROLL for (int r = 0; r < 4; ++r) sums[4 * half + r] += partial[r];
      }
    }
  }
#elif defined(__HIP__)
#define CK_JOIN(a, b) a##b
#define CK_BUILTIN(name) CK_JOIN(__builtin_amdgcn_, name)
  static constexpr int words = per_lane * sizeof(Multiplied) / sizeof(CK_MATRIX_WORD);
  using Operand = Either<words == 1, CK_MATRIX_WORD, NativeVector<CK_MATRIX_WORD, words>>;

  // The operand of instruction `part`.
  static DEVICE Operand operand(const Fragment& fragment, int part) {
    if constexpr (same<Multiplied, Element>) {
      struct Operands { Operand part[instructions]; };
      return bit_cast<Operands>(fragment).part[part];
    } else if constexpr (same<Multiplied, fp32>) {
      return unconverted(fragment, part);
    } else {
      constexpr u32 upper_halves = 0x07060302;
      const auto bits = [&](int e) CK_INLINE { return bit_cast<u32>(unconverted(fragment, part * per_lane + e)); };
      Words<sizeof(Operand)> pairs;
      UNROLL for (int e = 0; e < per_lane; e += 2) pairs.word[e / 2] = permute_bytes(bits(e + 1), bits(e), upper_halves);
      return bit_cast<Operand>(pairs);
    }
  }

  static DEVICE void issue(Sums& sums, const Fragment& a, const Fragment& b, int part) {
    const Operand x = operand(a, part), y = operand(b, part);
    NativeVector<Sum, Lanes::sums> d;
    UNROLL for (int r = 0; r < Lanes::sums; ++r) d[r] = sums[r];
    d = CK_BUILTIN(CK_MATRIX_NAME)(CK_MATRIX_ARGUMENTS(x, y, d));
    UNROLL for (int r = 0; r < Lanes::sums; ++r) sums[r] = d[r];
  }
#endif
};
