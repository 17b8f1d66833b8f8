// A dialect for the host, where threads run one after another. It has no barriers or warps.

#include <math.h>

#define __shared__
#define RF_KERNEL extern "C"

struct { u32 x, y, z; } threadIdx, blockIdx, blockDim = {1, 1, 1}, gridDim = {1, 1, 1};
__attribute__((aligned(16))) char shared[4096];

extern "C" void become(u32 block, u32 thread, u32 threads) {
  blockIdx.x = block, threadIdx.x = thread, blockDim.x = threads;
}

inline float rf_widen(f16 x) { return rf_bitcast<_Float16>(x); }
inline f16 rf_to_f16(float x) { return rf_bitcast<f16>(_Float16(x)); }
inline float rf_fast_div(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

#define __expf expf
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

#define ATOMIC(name, result)                                      \
  template <class T> T name(T* address, T x, T replacement = 0) { \
    const T old = *address;                                       \
    *address = result;                                            \
    return old;                                                   \
  }

ATOMIC(atomicAdd, old + x)
ATOMIC(atomicAnd, old & x)
ATOMIC(atomicOr, old | x)
ATOMIC(atomicXor, old ^ x)
ATOMIC(atomicExch, x)
ATOMIC(atomicMax, x > old ? x : old)
ATOMIC(atomicMin, x < old ? x : old)
ATOMIC(atomicInc, old >= x ? 0 : old + 1)
ATOMIC(atomicDec, old == 0 || old > x ? x : old - 1)
ATOMIC(atomicCAS, old == x ? replacement : old)
