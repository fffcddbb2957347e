// The back end's maths library, for float and double.
#pragma once

#include "arch/platform.hpp"

#if defined(__CUDACC_RTC__)
#define CK_LIBM(T, name, c_name, suffix, parameters, arguments) DEVICE T name parameters { return ::c_name arguments; }
#elif defined(__HIP__)
// hiprtc links ROCm's library (OCML) into every kernel, but declares it only in its header.
#define CK_LIBM(T, name, c_name, suffix, parameters, arguments)                      \
  extern "C" __attribute__((device, const)) T __ocml_##name##_##suffix parameters; \
  DEVICE T name parameters { return __ocml_##name##_##suffix arguments; }
#else
#define CK_LIBM(T, name, c_name, suffix, parameters, arguments) DEVICE T name parameters { return __builtin_##c_name arguments; }
#endif

#define CK_FLOAT(name) CK_LIBM(float, name, name##f, f32, (float x), (x))
#define CK_DOUBLE(name) CK_LIBM(double, name, name, f64, (double x), (x))

namespace libm {
CK_FLOAT(floor) CK_FLOAT(sin) CK_FLOAT(cos) CK_FLOAT(atan)
CK_DOUBLE(floor) CK_DOUBLE(sin) CK_DOUBLE(cos) CK_DOUBLE(atan)
CK_DOUBLE(sqrt) CK_DOUBLE(exp) CK_DOUBLE(expm1) CK_DOUBLE(log) CK_DOUBLE(log1p) CK_DOUBLE(tanh) CK_DOUBLE(erfc)
CK_LIBM(double, pow, pow, f64, (double x, double y), (x, y))
}  // namespace libm
