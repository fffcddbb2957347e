// Multiplies a wave's fragments on the matrix cores, or on the host's lane-by-lane model of them.
// The source names the instruction in CK_MMA_NAME and, for AMD, gives CK_MMA_WORD and CK_MMA_ARGUMENTS.
#pragma once

#include "core/functions.hpp"
#include "common/mma_layouts.hpp"

// Rounds each fp32 to the nearest TF32, since the instructions themselves would truncate.
template <int bytes> DEVICE void round_to_tf32(Words<bytes>& values) {
  UNROLL for (u32& word : values.word) {
#if defined(__CUDACC_RTC__)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
#else
    word = (word & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : (word + 0x1000) & ~0x1fffu;
#endif
  }
}

// Fragments hold `Element`, and the instruction multiplies `Multiplied`, `mma_k` elements of K at a time. An
// instruction that accumulates with too few bits for a long sum `promotes` each of its results to an fp32 accumulator.
// By default a lane's part of a fragment is at least a 16-byte chunk.
template <class Lanes, class Element, int mma_k, bool tf32, class Multiplied = Element, bool promotes = false,
          int fragment_k = 16 / sizeof(Element) * Lanes::groups>
struct MmaOp : Lanes {
  using Accumulator = AccumulatorOf<Element>;
  static constexpr int per_lane = mma_k / Lanes::groups;  // elements that one instruction takes from a lane
  static constexpr int elements = math::max(per_lane, fragment_k / Lanes::groups);
  static constexpr int instructions = elements / per_lane;
  using Fragment = Pack<Element, elements>;
  using Accumulators = Accumulator[Lanes::accumulators];

  // Which k of one instruction element e of a lane's operand is.
  static DEVICE int k_index(int lane, int e) { return Lanes::template k<Element>(lane, e, per_lane); }

  // A fragment as `multiply` takes it.
  static DEVICE Fragment prepare(Fragment fragment) {
    if constexpr (tf32) round_to_tf32(fragment);
    return fragment;
  }

  // Element e of a fragment as the float that is converted to `Multiplied`. bf16 takes the upper half of that float,
  // so it is first scaled up by about half a bf16 ulp. That rounds to within 2^-8 of the value in one instruction, and
  // leaves alone infinity, NaN and every value that bf16 holds.
  static DEVICE float unconverted(const Fragment& fragment, int e) {
    return is_same_v<Multiplied, bf16> ? fragment[e] * (1 + 3.0f / 1024) : fragment[e];
  }

#if defined(CK_HOST)
  // The element of a fragment that is element e of instruction `part`'s operand. An 8-bit float that is converted to
  // fp16 gives each instruction one pair from every word.
  static int held(int part, int e) {
    return sizeof(Element) == 1 && is_same_v<Multiplied, fp16> ? e / 2 * 4 + part * 2 + e % 2 : part * per_lane + e;
  }

  // Element e of a fragment as the instruction sees it.
  static Accumulator multiplied(const Fragment& fragment, int e) {
    if constexpr (is_same_v<Multiplied, Element>) return as_hardware_operand<Element>(fragment[e]);
    else if constexpr (is_same_v<Multiplied, bf16>) return widen<bf16>(bit_cast<u32>(unconverted(fragment, e)) >> 16);
    else return fragment[e];
  }

  template <int m, int n> static void multiply(Accumulators (&acc)[m][n], const Fragment (&a)[m], const Fragment (&b)[n]) {
    constexpr int side = Lanes::rows, ks = mma_k * instructions, copies = CK_WAVE / side / Lanes::groups;
    struct Operands { Accumulator a[copies][ks][m * side], b[copies][ks][n * side]; };
    struct Product { fn::Wrapping<Accumulator> d[m * side][n * side]; };
    static_assert(sizeof(Operands) <= sizeof(Wave::in) && sizeof(Product) <= sizeof(Wave::out));
    Wave& wave = this_wave();
    Operands& in = *reinterpret_cast<Operands*>(wave.in);
    Product& out = *reinterpret_cast<Product*>(wave.out);
    const int lane = lane_index(), copy = lane / (CK_WAVE / copies);
    for (int part = 0; part < instructions; ++part)
      for (int e = 0; e < per_lane; ++e) {
        const int row = Lanes::row(lane, e, per_lane), k = part * mma_k + k_index(lane, e);
        for (int i = 0; i < m; ++i) in.a[copy][k][i * side + row] = multiplied(a[i], held(part, e));
        for (int j = 0; j < n; ++j) in.b[copy][k][j * side + row] = multiplied(b[j], held(part, Lanes::b_element(e, per_lane)));
      }
    meet(wave.meeting, CK_WAVE, [&] {
      // Lanes that must repeat others do so exactly.
      if (copies > 1) require(!__builtin_memcmp(in.a[0], in.a[copies - 1], sizeof in.a[0]), "lanes differ in their copies of A");
      if (copies > 1) require(!__builtin_memcmp(in.b[0], in.b[copies - 1], sizeof in.b[0]), "lanes differ in their copies of B");
      for (int row = 0; row < m * side; ++row) {
        fn::Wrapping<Accumulator> line[n * side] = {};
        for (int k = 0; k < ks; k += 2)
          for (int col = 0; col < n * side; ++col)
            line[col] += in.a[0][k][row] * in.b[0][k][col] + in.a[0][k + 1][row] * in.b[0][k + 1][col];
        __builtin_memcpy(out.d[row], line, sizeof line);
      }
    });
    for (int r = 0; r < Lanes::accumulators; ++r) {
      const int row = Lanes::accumulator_row(lane, r), col = Lanes::accumulator_col(lane, r);
      for (int i = 0; i < m; ++i)
        for (int j = 0; j < n; ++j) acc[i][j][r] += out.d[i * side + row][j * side + col];
    }
  }

  // The same for one atom.
  static void multiply(Accumulators& acc, const Fragment& a, const Fragment& b) {
    multiply(reinterpret_cast<Accumulators(&)[1][1]>(acc), {a}, {b});
  }
#else
  static DEVICE void multiply(Accumulators& acc, const Fragment& a, const Fragment& b) {
    UNROLL for (int part = 0; part < instructions; ++part) issue(acc, a, b, part);
  }
  template <int m, int n> static DEVICE void multiply(Accumulators (&acc)[m][n], const Fragment (&a)[m], const Fragment (&b)[n]) {
    UNROLL for (int part = 0; part < instructions; ++part)
      UNROLL for (int i = 0; i < m; ++i)
        UNROLL for (int j = 0; j < n; ++j) issue(acc[i][j], a[i], b[j], part);
  }
#endif

#if defined(__CUDACC_RTC__)
#define CK_TEXT(...) #__VA_ARGS__
#define CK_MMA(kind, ...)                                                                                  \
  asm("mma.sync.aligned." CK_TEXT(__VA_ARGS__) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                                     \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[2 * half]), "r"(b.word[2 * half + 1]))
  // The operand of instruction `part`. An 8-bit float takes two fp16 instructions, for each word's low and high pair.
  static DEVICE Words<16> operand(const Fragment& fragment, int part) {
    Words<16> words = fragment;
    if constexpr (is_same_v<Element, bf8_ocp>) {
      UNROLL for (u32& word : words.word) word = __byte_perm(word, 0, part ? 0x3424 : 0x1404);  // Byte 4 is zero.
    } else if constexpr (!is_same_v<Multiplied, Element>) {
      UNROLL for (u32& word : words.word) word = fp8_pair_to_fp16(word >> 16 * part);
    }
    return words;
  }

  static DEVICE void issue(Accumulators& acc, const Fragment& a_fragment, const Fragment& b_fragment, int part) {
    const Words<16> a = operand(a_fragment, part), b = operand(b_fragment, part);
    UNROLL for (int half = 0; half < 2; ++half) {
      Accumulator partial[4] = {};
      Accumulator* d = promotes ? partial : acc + 4 * half;
      if constexpr (is_same_v<Accumulator, int>) CK_MMA("+r", CK_MMA_NAME);
      else CK_MMA("+f", CK_MMA_NAME);
      if constexpr (promotes) {
        UNROLL for (int r = 0; r < 4; ++r) acc[4 * half + r] += partial[r];
      }
    }
  }
#elif defined(__HIP__)
#define CK_JOIN(a, b) a##b
#define CK_BUILTIN(name) CK_JOIN(__builtin_amdgcn_, name)
  static constexpr int words = per_lane * sizeof(Multiplied) / sizeof(CK_MMA_WORD);
  using Operand = conditional_t<words == 1, CK_MMA_WORD, NativeVector<CK_MMA_WORD, words>>;

  // The operand of instruction `part`.
  static DEVICE Operand operand(const Fragment& fragment, int part) {
    if constexpr (is_same_v<Multiplied, Element>) {
      struct Operands { Operand part[instructions]; };
      return bit_cast<Operands>(fragment).part[part];
    } else if constexpr (is_same_v<Multiplied, fp32>) {
      return unconverted(fragment, part);
    } else {
      constexpr u32 upper_halves = 0x07060302;
      const auto bits = [&](int e) CK_INLINE { return bit_cast<u32>(unconverted(fragment, part * per_lane + e)); };
      Words<sizeof(Operand)> pairs;
      UNROLL for (int e = 0; e < per_lane; e += 2) pairs.word[e / 2] = permute_bytes(bits(e + 1), bits(e), upper_halves);
      return bit_cast<Operand>(pairs);
    }
  }

  static DEVICE void issue(Accumulators& acc, const Fragment& a, const Fragment& b, int part) {
    const Operand x = operand(a, part), y = operand(b, part);
    NativeVector<Accumulator, Lanes::accumulators> d;
    UNROLL for (int r = 0; r < Lanes::accumulators; ++r) d[r] = acc[r];
    d = CK_BUILTIN(CK_MMA_NAME)(CK_MMA_ARGUMENTS(x, y, d));
    UNROLL for (int r = 0; r < Lanes::accumulators; ++r) acc[r] = d[r];
  }
#endif
};

#if defined(CK_BUFFER_FLAGS)  // The target is an AMD chip, or the host's model of one.
// TF32 for a chip that has no such instruction. Each fp32 operand is split into a bf16 head and a bf16 tail, and three
// bf16 instructions add all products but that of the two tails. The result is more exact than TF32's.
template <class Lanes, int mma_k> struct SplitOp : MmaOp<Lanes, bf16, mma_k, false> {
  using Bf16Op = MmaOp<Lanes, bf16, mma_k, false>;
  using Part = typename Bf16Op::Fragment;
  using Fragment = Pack<fp32, Bf16Op::elements>;
  static constexpr int instructions = 3 * Bf16Op::instructions, part_words = Part::bytes / 4;

  // Leaves the heads in the fragment's first half, and the tails in its second. Both are truncated, which cannot overflow.
  static DEVICE Fragment prepare(const Fragment& values) {
    constexpr u32 upper_halves = 0x07060302;
    const auto tail = [&](int e) CK_INLINE { return bit_cast<u32>(values[e] - bit_cast<float>(values.word[e] & 0xffff0000)); };
    Fragment parts;
    UNROLL for (int w = 0; w < part_words; ++w) {
      parts.word[w] = permute_bytes(values.word[2 * w + 1], values.word[2 * w], upper_halves);
      parts.word[part_words + w] = permute_bytes(tail(2 * w + 1), tail(2 * w), upper_halves);
    }
    return parts;
  }

  template <int count> struct Parts {
    Part heads[count], tails[count];
    DEVICE explicit Parts(const Fragment (&fragments)[count]) {
      UNROLL for (int i = 0; i < count; ++i)
        UNROLL for (int w = 0; w < part_words; ++w) {
          heads[i].word[w] = fragments[i].word[w];
          tails[i].word[w] = fragments[i].word[part_words + w];
        }
    }
  };

  template <int m, int n>
  static DEVICE void multiply(typename Bf16Op::Accumulators (&acc)[m][n], const Fragment (&a)[m], const Fragment (&b)[n]) {
    const Parts<m> x(a);
    const Parts<n> y(b);
    Bf16Op::multiply(acc, x.tails, y.heads);
    Bf16Op::multiply(acc, x.heads, y.tails);
    Bf16Op::multiply(acc, x.heads, y.heads);
  }
};
#endif
