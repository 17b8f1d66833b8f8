// What NVIDIA spells in its own way.

#ifdef RF_MAX_THREADS
#define RF_KERNEL extern "C" __global__ __launch_bounds__(RF_MAX_THREADS, 1)
#else
#define RF_KERNEL extern "C" __global__
#endif

RF_INLINE float rf_widen(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(u16(x)));
  return y;
}

RF_INLINE f16 rf_to_f16(float x) {
  u16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return f16(y);
}

#if __CUDA_ARCH__ >= 800
#define RF_HAS_BF16
RF_INLINE bf16 rf_to_bf16(float x) {
  u16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return bf16(y);
}
#endif

#if __CUDA_ARCH__ >= 750
#define RF_HAS_FAST_ACTIVATIONS
RF_INLINE float rf_fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Not by way of tanh, which would lose the relative accuracy of a gate that is nearly shut.
RF_INLINE float rf_fast_sigmoid(float x) {
  x *= -1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// These instructions saturate, and the wide one also makes NaN the least integer.
RF_INLINE i32 rf_saturate(i32, float x) { return __float2int_rz(fmaxf(x, -0x1p31f)); }
RF_INLINE i64 rf_saturate(i64, float x) {
  i64 y;
  asm("cvt.rzi.s64.f32 %0, %1;" : "=l"(y) : "f"(x));
  return y;
}

// Where the optimiser sees a truncation widened again, it works in 64 bits, in two ways that ptxas
// gets wrong. It takes constants in the upper half for equal, and of a choice between two integers
// whose lower halves were compared it may keep 16 bits. So truncations are hidden from it.
#define RF_HAS_LOW_WORD
RF_INLINE i32 rf_low_word(u64 x) {
  i32 y;
  asm("cvt.u32.u64 %0, %1;" : "=r"(y) : "l"(x));
  return y;
}

// For an `x` that is not subnormal, the same bits as `rsqrtf`.
#define RF_HAS_RSQRT_OF_NORMAL
RF_INLINE float rf_rsqrt_of_normal(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within two units in the last place, and with no branch.
RF_INLINE float rf_fast_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

#define RF_HAS_ROUGH_DIV
RF_INLINE float rf_approx_div(float a, float b) { return rf_fast_div(a, b); }

// The optimiser would turn a plain choice back into a branch.
RF_INLINE float rf_choose(bool condition, float a, float b) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p; }"
      : "+f"(a) : "f"(b), "r"(u32(condition)));
  return a;
}

// Correctly rounded or NaN, with no branch. An estimate is corrected by its exact remainder, which
// works while nothing is near underflow. An overflow gives NaN by itself.
#define RF_HAS_HASTY
#define RF_GIVE_UP __int_as_float(0x7fffffff)
RF_INLINE float rf_speculative_div(float a, float b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  inverse = fmaf(inverse, fmaf(-b, inverse, 1), inverse);
  const float estimate = __fmul_rn(a, inverse);
  const float quotient = fmaf(inverse, fmaf(-b, estimate, a), estimate);
  const bool is_sure = (fminf(fabsf(a), fabsf(estimate)) >= 0x1p-100f) & (fabsf(b) < 0x1p120f);
  return rf_choose(is_sure, quotient, rf_choose(a == 0, estimate, RF_GIVE_UP));
}

RF_INLINE float rf_speculative_sqrt(float x) {
  const float inverse = rf_rsqrt_of_normal(x), estimate = __fmul_rn(x, inverse);
  const float root = fmaf(fmaf(-estimate, estimate, x), 0.5f * inverse, estimate);
  return rf_choose(x >= 0x1p-100f, root, rf_choose(x == 0, x, RF_GIVE_UP));
}

// For lanes that need not have come here together.
#define RF_HAS_LANE_SWAP
RF_INLINE bool rf_whole_warp_is_here() { return __activemask() == ~0u; }
template <class T> RF_INLINE T rf_swap_with_neighbour(T x) { return __shfl_xor_sync(~0u, x, 1); }
RF_INLINE bool rf_lane_is_odd() {
  u32 lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane & 1;
}

// Lanes that do not exist or have ended are not waited for, so the full mask is always right.
RF_INLINE void rf_warp_barrier() { __syncwarp(); }
RF_INLINE i64 rf_ballot(bool condition) { return __ballot_sync(~0u, condition); }
RF_INLINE u32 rf_shuffle_word(u32 word, i32 thread) { return __shfl_sync(~0u, word, thread); }

// A kernel whose threads wait for each other keeps its YIELDs (see yields.py). So it takes the slower
// barriers, which do not let ptxas suppose that a warp arrives together.
#if defined(RF_MAY_WAIT) && __CUDA_ARCH__ >= 700
#define RF_HAS_BARRIER
RF_INLINE void rf_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }
RF_INLINE i64 rf_block_count(bool condition) {
  u32 count;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.popc.u32 %0, 0, p; }"
               : "=r"(count) : "r"(u32(condition)) : "memory");
  return count;
}
#else
RF_INLINE i64 rf_block_count(bool condition) { return __syncthreads_count(condition); }
#endif

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
template <class Index> RF_INLINE void rf_add_channels(float* array, Index i, float x, Index j, float y) {
  if (j == i + 1 && u64(array + i) % 8 == 0) atomicAdd((float2*)(array + i), make_float2(x, y));
  else atomicAdd(array + i, x), atomicAdd(array + j, y);
}

template <class Index>
RF_INLINE void rf_add_channels(float* array, Index i, float x, Index j, float y, Index k, float z, Index l, float w) {
  if (j == i + 1 && k == i + 2 && l == i + 3 && u64(array + i) % 16 == 0)
    atomicAdd((float4*)(array + i), make_float4(x, y, z, w));
  else atomicAdd(array + i, x), atomicAdd(array + j, y), atomicAdd(array + k, z), atomicAdd(array + l, w);
}
#endif

RF_INLINE void rf_prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

RF_INLINE i32 rf_opaque(i32 x) {
  asm volatile("" : "+r"(x));
  return x;
}
