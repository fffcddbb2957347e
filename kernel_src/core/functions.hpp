// The functions that elementwise expressions can call. The first templates also serve int32, whose arithmetic wraps.
// Floats take each back end's fastest instructions, from `native`. Doubles take its maths library, `libm`.
#pragma once

#include "arch/libm.hpp"
#include "core/numbers.hpp"

namespace fn {

template <class T> using Wrapping = conditional_t<is_same_v<T, int>, u32, T>;

template <class T> DEVICE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> DEVICE T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> DEVICE T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> DEVICE T neg(T a) { return T(-Wrapping<T>(a)); }
template <class T> DEVICE T abs(T a) { return a <= 0 ? sub(T(0), a) : a; }
// NaN passes through these, unlike through the hardware's min and max.
template <class T> DEVICE T min(T a, T b) { return b < a || b != b ? b : a; }
template <class T> DEVICE T max(T a, T b) { return b > a || b != b ? b : a; }
// This one takes the other argument in place of a NaN.
template <class T> DEVICE T fmax(T a, T b) { return b > a || a != a ? b : a; }
template <class T> DEVICE T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <class T> DEVICE T relu(T x) { return x < 0 ? 0 : x; }

template <class T> DEVICE T step(T x) { return x > 0 ? 1 : 0; }
template <class T> DEVICE T div(T a, T b) { return a / b; }
template <class T> DEVICE T round(T x) { return native::rint(x); }
template <class T> DEVICE T floor(T x) { return libm::floor(x); }
template <class T> DEVICE T sin(T x) { return libm::sin(x); }
template <class T> DEVICE T cos(T x) { return libm::cos(x); }
template <class T> DEVICE T atan(T x) { return libm::atan(x); }

DEVICE double exp(double x) { return libm::exp(x); }
DEVICE double log(double x) { return libm::log(x); }
DEVICE double sqrt(double x) { return libm::sqrt(x); }
DEVICE double rsqrt(double x) { return 1 / sqrt(x); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
DEVICE double expm1(double x) { return libm::expm1(x); }
DEVICE double tanh(double x) { return libm::tanh(x); }
DEVICE double softplus(double x) { return relu(x) + libm::log1p(exp(-abs(x))); }
DEVICE double normal_cdf(double x) { return 0.5 * libm::erfc(x * -0.7071067811865476); }
DEVICE double pow(double x, double y) { return libm::pow(x, y); }

DEVICE float exp(float x) { return native::exp(x); }
DEVICE float log(float x) { return native::log(x); }
DEVICE float sqrt(float x) { return native::sqrt(x); }
DEVICE float rsqrt(float x) { return native::rsqrt(x); }
DEVICE float sigmoid(float x) {
#if defined(__CUDACC_RTC__)
  // `exp` takes three more instructions to keep a subnormal result, which adding 1 would lose anyway.
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  return native::reciprocal(1.0f + power);
#else
  return native::reciprocal(1.0f + exp(-x));
#endif
}

// exp(x) - 1, by its series where the subtraction would cancel.
DEVICE float expm1(float x) {
  const float series = x * (1 + x * (1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720))))));
  return abs(x) < 0.25f ? series : exp(x) - 1;
}

DEVICE float tanh(float x) {
  const float e = expm1(-2 * abs(x)), magnitude = -e * native::reciprocal(e + 2);
  return x < 0 ? -magnitude : magnitude;
}

DEVICE float softplus(float x) {
  // log1p(u) = log(1 + u) * u / ((1 + u) - 1), where the last factor undoes the rounding of 1 + u.
  const float u = exp(-abs(x)), sum = 1 + u;
  return relu(x) + (sum == 1 ? u : log(sum) * (u / (sum - 1)));
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, within 1e-7.
DEVICE float normal_cdf(float x) {
  const float z = abs(x) * 0.70710678f, t = native::reciprocal(1 + 0.3275911f * z);
  const float series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * series * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

DEVICE float pow(float x, float y) {
  const bool is_integer = y == round(y);
  if (is_integer && abs(y) <= 64) {  // Exponentiation by squaring is exact where the result is representable.
    float product = 1, factor = x;
    UNROLL for (int bit = 0; bit < 7; ++bit, factor *= factor)
      if (int(abs(y)) >> bit & 1) product *= factor;
    return y < 0 ? 1 / product : product;
  }
  if (x == 1) return 1;
  const float magnitude = exp(y * log(is_integer ? abs(x) : x));
  return x < 0 && y * 0.5f != round(y * 0.5f) ? -magnitude : magnitude;
}

template <class T> DEVICE T leaky_relu(T x, T slope) { return x < 0 ? x * slope : x; }
template <class T> DEVICE T elu(T x, T alpha) { return x < 0 ? alpha * expm1(x) : x; }
template <class T> DEVICE T gelu(T x) { return x * normal_cdf(x); }
template <class T> DEVICE T silu(T x) { return x * sigmoid(x); }
template <class T> DEVICE T hardswish(T x) { return x * clamp(x + 3, T(0), T(6)) * (T(1) / 6); }
template <class T> DEVICE T gelu_tanh(T x) { return x * sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x)); }

}  // namespace fn
