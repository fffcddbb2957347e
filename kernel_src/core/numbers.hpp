// Element types, packs of them in registers, and the one rounding from an accumulator to a stored value.
#pragma once

#include "arch/platform.hpp"

using fp64 = double;
using fp32 = float;
using int64 = i64;
using int32 = int;
using int8 = signed char;
using uint8 = unsigned char;
struct bf16 { u16 bits; };

// A floating-point format that is stored in `Bits`. `largest` is the code of the largest magnitude that rounding gives:
// infinity for fp16, and the largest finite one for the 8-bit formats, which saturate.
template <class Bits, int mantissa_bits, int exponent_bias, u32 largest_code, u32 nan_code> struct SmallFloat {
  static constexpr int mantissa = mantissa_bits, bias = exponent_bias;
  static constexpr u32 sign = 1u << (8 * sizeof(Bits) - 1), largest = largest_code, nan = nan_code;
  Bits bits;
};
using fp16 = SmallFloat<u16, 10, 15, 0x7c00, 0x7e00>;
using fp8_ocp = SmallFloat<u8, 3, 7, 0x7e, 0x7f>;
using fp8_fnuz = SmallFloat<u8, 3, 8, 0x7f, 0x80>;
using bf8_ocp = SmallFloat<u8, 2, 15, 0x7b, 0x7e>;
using bf8_fnuz = SmallFloat<u8, 2, 16, 0x7f, 0x80>;

constexpr int scale_block = 128;  // the elements of a row that share a scale, in block-scaled fp8

template <class T> constexpr bool is_byte_integer = is_same_v<T, int8> || is_same_v<T, uint8>;
template <class T> constexpr int lowest_byte = is_same_v<T, int8> ? -128 : 0;
template <class T> constexpr int highest_byte = lowest_byte<T> + 255;

// The type in which arithmetic on T is done.
template <class T>
using AccumulatorOf = conditional_t<is_byte_integer<T> || is_same_v<T, int32>, int, conditional_t<is_same_v<T, fp64>, double, float>>;
// The registers that hold the bits of one T.
template <class T> using BitsOf = conditional_t<sizeof(T) == 8, u64, u32>;

DEVICE float power_of_two(int exponent) { return bit_cast<float>(u32(127 + exponent) << 23); }

template <class T> DEVICE float decode(u32 bits) {
  const u32 code = bits & (T::sign - 1);
  float magnitude = code >> T::mantissa ? bit_cast<float>((code << (23 - T::mantissa)) + ((127 - T::bias) << 23))
                                        : float(code) * power_of_two(1 - T::bias - T::mantissa);
  if (is_same_v<T, fp16> && code == T::largest) magnitude = bit_cast<float>(0x7f800000u);
  if (code > T::largest || bits == T::nan) magnitude = bit_cast<float>(0x7fc00000u);
  return bit_cast<float>(bit_cast<u32>(magnitude) | (bits & T::sign) << (32 - 8 * sizeof(T)));
}

// Drops the low bits of a float's representation, rounding to nearest even.
DEVICE u32 round_off(u32 bits, int dropped) { return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped; }

template <class T> DEVICE u32 encode(float value) {
  if (value != value) return T::nan;
  const u32 bits = bit_cast<u32>(value) & 0x7fffffff;
  const float magnitude = bit_cast<float>(bits);
  const u32 code = magnitude < power_of_two(1 - T::bias)
                       ? u32(native::rint(magnitude * power_of_two(T::bias - 1 + T::mantissa)))
                       : math::min(round_off(bits - ((127 - T::bias) << 23), 23 - T::mantissa), T::largest);
  // FNUZ has no negative zero: that code is its NaN.
  const bool negative = bit_cast<int>(value) < 0 && (code || T::nan != T::sign);
  return negative ? code | T::sign : code;
}

// `bits` holds one element and nothing above it.
template <class T> DEVICE AccumulatorOf<T> widen(BitsOf<T> bits) {
  if constexpr (sizeof(T) >= 4) return bit_cast<T>(bits);
  else if constexpr (is_byte_integer<T>) return T(bits);
  else if constexpr (is_same_v<T, bf16>) return bit_cast<float>(bits << 16);
  else if constexpr (is_same_v<T, bf8_ocp>) return widen<fp16>(bits << 8);  // It is fp16's upper byte.
#if defined(__CUDACC_RTC__)
  else if constexpr (is_same_v<T, fp16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  }
#elif defined(__HIP__)
  else if constexpr (is_same_v<T, fp16>) return bit_cast<_Float16>(u16(bits));
#endif
  else return decode<T>(bits);
}

#if defined(CK_HOST)
// A value of type T as the modelled chip's matrix instructions and packed dot products read it.
template <class T> AccumulatorOf<T> as_hardware_operand(AccumulatorOf<T> value) {
#if defined(CK_FLUSHES_SUBNORMALS)
  if constexpr (sizeof(T) == 2) return __builtin_fabsf(value) < power_of_two(is_same_v<T, fp16> ? -14 : -126) ? 0 : value;
#endif
  return value;
}
#endif

// Rounds to nearest even. Integers and 8-bit floats saturate, and NaN becomes the integer 0.
template <class T> DEVICE BitsOf<T> narrow(float value) {
  if constexpr (is_same_v<T, fp32> || is_same_v<T, fp64>) return bit_cast<BitsOf<T>>(T(value));
  else if constexpr (is_same_v<T, int32>)
    return value != value ? 0 : value >= 2147483648.0f ? 0x7fffffff : int(native::rint(math::max(value, -2147483648.0f)));
  else if constexpr (is_byte_integer<T>)
    return value != value ? 0 : u8(int(native::rint(math::min(math::max(value, float(lowest_byte<T>)), float(highest_byte<T>)))));
#if defined(__CUDACC_RTC__)
  else if constexpr (sizeof(T) == 2) {
    u16 bits;
    if constexpr (is_same_v<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
#elif defined(__gfx950__)
  else if constexpr (is_same_v<T, bf16>) return bit_cast<u16>(__bf16(value));
#endif
  else if constexpr (is_same_v<T, bf16>) return value != value ? 0x7fc0 : round_off(bit_cast<u32>(value), 16);
#if defined(__HIP__)
  else if constexpr (is_same_v<T, fp16>) return bit_cast<u16>(_Float16(value));
#endif
  else return encode<T>(value);
}

template <class T> DEVICE BitsOf<T> narrow(int value) {
  if constexpr (is_same_v<T, int32>) return value;
  else if constexpr (is_same_v<T, fp64>) return bit_cast<u64>(double(value));
  else if constexpr (is_byte_integer<T>) return u8(math::min(math::max(value, lowest_byte<T>), highest_byte<T>));
  else return narrow<T>(float(value));
}

// Rounds to odd: an inexact result gets a last bit of one. Rounding that to fewer bits is as good as rounding `value`.
DEVICE float round_to_odd(double value) {
  const float nearest = float(value);
  const u32 bits = bit_cast<u32>(nearest);
  if (bits & 1 || !(nearest < value || nearest > value)) return nearest;
  return bit_cast<float>((nearest < value) == (value > 0) ? bits + 1 : bits - 1);
}

template <class T> DEVICE BitsOf<T> narrow(double value) {
  if constexpr (is_same_v<T, fp32> || is_same_v<T, fp64>) return bit_cast<BitsOf<T>>(T(value));
  else if constexpr (is_same_v<T, int32>)
    return value != value ? 0 : int(native::rint(math::min(math::max(value, -2147483648.0), 2147483647.0)));
  else return narrow<T>(round_to_odd(value));
}

// Rounds two values to a type of at most 16 bits, and packs them with the first in the low bits.
template <class T, class Value> DEVICE u32 narrow_pair(Value low, Value high) {
#if defined(__CUDACC_RTC__)
  u32 pair;
  if constexpr (is_same_v<T, fp16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(float(high)), "f"(float(low)));
    return pair;
  } else if constexpr (is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(float(high)), "f"(float(low)));
    return pair;
  } else if constexpr (is_same_v<T, fp8_ocp> && __CUDA_ARCH__ >= 890) {
    u16 bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(float(high)), "f"(float(low)));
    return bytes;
  } else
#elif defined(__gfx950__)
  if constexpr (is_same_v<T, bf16>) {  // One v_cvt_pk_bf16_f32, which earlier chips lack, rounds both.
    const NativeVector<float, 2> values = {float(low), float(high)};
    return bit_cast<u32>(__builtin_convertvector(values, NativeVector<__bf16, 2>));
  } else
#endif
    return narrow<T>(low) | narrow<T>(high) << 8 * sizeof(T);
}

template <class T> DEVICE u32 narrow_pair(double low, double high) { return narrow_pair<T>(round_to_odd(low), round_to_odd(high)); }

// Two E4M3 numbers as two fp16 numbers, which hold them exactly.
DEVICE u32 fp8_pair_to_fp16(u16 pair) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
#else
  return narrow_pair<fp16>(widen<fp8_ocp>(pair & 0xff), widen<fp8_ocp>(pair >> 8));
#endif
}

// `count` elements in registers. Indices must be known at compile time, or the pack moves to memory.
template <class T, int count> struct Pack : Words<sizeof(T) * count> {
  static constexpr int bytes = sizeof(T) * count, width = 8 * sizeof(T), per_word = math::max(int(4 / sizeof(T)), 1);

  DEVICE BitsOf<T> bits(int i) const {
    if constexpr (width == 64) return this->word[2 * i] | u64(this->word[2 * i + 1]) << 32;
    else if constexpr (per_word == 1 || count == 1) return this->word[i];
    else return this->word[i / per_word] >> width * (i % per_word) & ((1u << width) - 1);
  }
  DEVICE AccumulatorOf<T> operator[](int i) const { return widen<T>(bits(i)); }

  // Elements are put in ascending order; `bits` may hold several.
  DEVICE void put(int i, BitsOf<T> bits) {
    if constexpr (width == 64) {
      this->word[2 * i] = u32(bits);
      this->word[2 * i + 1] = u32(bits >> 32);
    } else {
      u32& word = this->word[i / per_word];
      word = i % per_word ? word | bits << width * (i % per_word) : bits;
    }
  }
  template <int n> DEVICE void put(int i, const Pack<T, n>& part) {
    UNROLL for (int w = 0; w < ceil_div(n, per_word); ++w) put(i + w * per_word, width == 64 ? part.bits(w) : part.word[w]);
  }

  // The pack whose element i is value(i), rounded to T.
  template <class Function> static DEVICE Pack of(Function value) {
    Pack pack;
    if constexpr (per_word == 1 || count == 1) {
      UNROLL for (int i = 0; i < count; ++i) pack.put(i, narrow<T>(value(i)));
    } else {
      UNROLL for (int i = 0; i < count; i += 2) pack.put(i, narrow_pair<T>(value(i), value(i + 1)));
    }
    return pack;
  }
};

// Reads `count` elements as runs of `run` adjacent ones, `step` elements apart.
template <int count, int run, class T> DEVICE Pack<T, count> load_pack(const T* data, offset_t offset, offset_t step) {
  Pack<T, count> pack;
  UNROLL for (int i = 0; i < count; i += run)
    pack.put(i, Pack<T, run>{load_global<sizeof(T) * run>(data + offset_t(offset + i * step))});
  return pack;
}
