// The functions that elementwise expressions can call. The templates also serve int32, whose arithmetic wraps.
// `native` has each back end's fastest form of a function, and `libm` its maths library.
#pragma once

#include "core/numbers.hpp"

namespace fn {

template <class T> using Wrapping = conditional_t<is_same_v<T, int>, u32, float>;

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

DEVICE float div(float a, float b) { return a / b; }
DEVICE float exp(float x) { return native::exp(x); }
DEVICE float log(float x) { return native::log(x); }
DEVICE float sqrt(float x) { return native::sqrt(x); }
DEVICE float rsqrt(float x) { return native::rsqrt(x); }
DEVICE float round(float x) { return native::rint(x); }
template <class T> DEVICE T floor(T x) { return libm::floor(x); }
template <class T> DEVICE T sin(T x) { return libm::sin(x); }
template <class T> DEVICE T cos(T x) { return libm::cos(x); }
template <class T> DEVICE T atan(T x) { return libm::atan(x); }
DEVICE float leaky_relu(float x, float slope) { return x < 0 ? x * slope : x; }
DEVICE float sigmoid(float x) { return native::reciprocal(1.0f + exp(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float hardswish(float x) { return x * clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6); }

// exp(x) - 1, by its series where the subtraction would cancel.
DEVICE float expm1(float x) {
  const float series = x * (1 + x * (1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720))))));
  return abs(x) < 0.25f ? series : exp(x) - 1;
}
DEVICE float elu(float x, float alpha) { return x < 0 ? alpha * expm1(x) : x; }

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
DEVICE float gelu(float x) {
  const float z = abs(x) * 0.70710678f, t = native::reciprocal(1 + 0.3275911f * z);
  const float series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * series * exp(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}
DEVICE float gelu_tanh(float x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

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

}  // namespace fn
