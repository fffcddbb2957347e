// Integer types and small helpers. No standard header is included, since each run-time compiler has different ones.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <bool condition, class Yes, class No> struct conditional { using type = Yes; };
template <class Yes, class No> struct conditional<false, Yes, No> { using type = No; };
template <bool condition, class Yes, class No> using conditional_t = typename conditional<condition, Yes, No>::type;

template <class T, class U> constexpr bool is_same_v = false;
template <class T> constexpr bool is_same_v<T, T> = true;

template <int i> struct Constant { static constexpr int value = i; };

// A loop whose index is a constant from the start. Arrays in a loop that the compiler unrolls late may stay in memory.
template <int count, class Body> DEVICE void static_for(Body body) {
  if constexpr (count > 0) {
    static_for<count - 1>(body);
    body(Constant<count - 1>{});
  }
}

// The same, but it ends at the first body that returns false. It returns whether none did.
template <int count, class Body> DEVICE bool static_all(Body body) {
  if constexpr (count > 0) return static_all<count - 1>(body) && body(Constant<count - 1>{});
  else return true;
}

namespace math {
template <class T> constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T max(T a, T b) { return a < b ? b : a; }
}  // namespace math
template <class T, class U> constexpr T ceil_div(T a, U b) { return (a + b - 1) / b; }

template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
#if defined(__CUDACC_RTC__)
  return reinterpret_cast<const To&>(from);  // NVRTC's memcpy goes byte by byte.
#else
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
#endif
}

// What one memory instruction moves. One or two bytes lie in the low bits of a word of their own.
template <int bytes> struct alignas(bytes < 4 ? 4 : bytes > 16 ? 16 : bytes) Words {
  u32 word[(bytes + 3) / 4];
};

// Back ends fold a 1-D launch into a 2-D grid with rows of this many blocks, to stay within every runtime's limits.
constexpr u32 grid_row = 1u << 20;
