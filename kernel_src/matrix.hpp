// Multiplies a wave's fragments on the matrix cores, or on the host's lane-by-lane model of them.
// The source names the instruction in CK_MATRIX_NAME and, for AMD, gives CK_MATRIX_WORD and CK_MATRIX_ARGUMENTS.
#pragma once

#include "functions.hpp"
#include "lanes.hpp"

template <class Lanes, class Element, int depth, bool tf32> struct MatrixCores : Lanes {
  using Sum = Wide<Element>;
  static constexpr int per_lane = depth / Lanes::groups;  // elements that one instruction takes from a lane
  static constexpr int elements = larger(per_lane, int(16 / sizeof(Element)));
  static constexpr int instructions = elements / per_lane;
  using Fragment = Pack<Element, elements>;
  using Sums = Sum[Lanes::sums];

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

#if defined(CK_HOST)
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
      const int k = e / per_lane * depth + Lanes::k(lane, e % per_lane, per_lane);
      for (int i = 0; i < m; ++i) in.a[copy][k][i * side + row] = a[i][e];
      for (int j = 0; j < n; ++j) in.b[copy][k][j * side + row] = b[j][Lanes::b_element(e, per_lane)];
    }
    meet(wave.meeting, CK_WAVE, [&] {
      // Lanes that must repeat others do so exactly.
      if (copies > 1) require(!__builtin_memcmp(in.a[0], in.a[copies - 1], sizeof in.a[0]));
      if (copies > 1) require(!__builtin_memcmp(in.b[0], in.b[copies - 1], sizeof in.b[0]));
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
  static DEVICE void issue(Sums& sums, const Fragment& a, const Fragment& b, int) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Sum* d = sums + 4 * half;
      if constexpr (same<Sum, int>) CK_MMA("+r", CK_MATRIX_NAME);
      else CK_MMA("+f", CK_MATRIX_NAME);
    }
  }
#elif defined(__HIP__)
#define CK_JOIN(a, b) a##b
#define CK_BUILTIN(name) CK_JOIN(__builtin_amdgcn_, name)
  static DEVICE void issue(Sums& sums, const Fragment& a, const Fragment& b, int part) {
    constexpr int words = per_lane * sizeof(Element) / sizeof(CK_MATRIX_WORD);
    using Operand = Either<words == 1, CK_MATRIX_WORD, NativeVector<CK_MATRIX_WORD, words>>;
    struct Operands { Operand part[instructions]; };
    const Operand x = bit_cast<Operands>(a).part[part], y = bit_cast<Operands>(b).part[part];
    NativeVector<Sum, Lanes::sums> d;
    UNROLL for (int r = 0; r < Lanes::sums; ++r) d[r] = sums[r];
    d = CK_BUILTIN(CK_MATRIX_NAME)(CK_MATRIX_ARGUMENTS(x, y, d));
    UNROLL for (int r = 0; r < Lanes::sums; ++r) sums[r] = d[r];
  }
#endif
};
