// The types of generated code. After this file come a vendor's dialect, then the other headers.

#define RF_INLINE __device__ __forceinline__
#define RF_COLD static __device__ __attribute__((noinline))
#define RF_UNLIKELY(condition) __builtin_expect(condition, false)

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// For storage only. As enumerations they can be volatile, and never convert by accident.
enum class f16 : u16 {};
enum class bf16 : u16 {};

template <int Bytes> struct BitsOfSize;
template <> struct BitsOfSize<1> { typedef u8 type; };
template <> struct BitsOfSize<2> { typedef u16 type; };
template <> struct BitsOfSize<4> { typedef u32 type; };
template <> struct BitsOfSize<8> { typedef u64 type; };
template <class T> using Bits = typename BitsOfSize<sizeof(T)>::type;

template <class To, class From> RF_INLINE To rf_bitcast(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  union { From from; To to; } both = {from};
  return both.to;
}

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
RF_INLINE float rf_rough_div(float a, float b) { return rf_fast_div(a, b); }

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
RF_INLINE float rf_hasty_div(float a, float b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  inverse = fmaf(inverse, fmaf(-b, inverse, 1), inverse);
  const float estimate = __fmul_rn(a, inverse);
  const float quotient = fmaf(inverse, fmaf(-b, estimate, a), estimate);
  const bool is_sure = (fminf(fabsf(a), fabsf(estimate)) >= 0x1p-100f) & (fabsf(b) < 0x1p120f);
  return rf_choose(is_sure, quotient, rf_choose(a == 0, estimate, RF_GIVE_UP));
}

RF_INLINE float rf_hasty_sqrt(float x) {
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
RF_INLINE i64 rf_block_count(bool condition) { return __syncthreads_count(condition); }

// Conversions, and the primitives that C++ lacks or leaves undefined.

#ifndef RF_HAS_BF16
RF_INLINE bf16 rf_to_bf16(float x) {
  const u32 bits = rf_bitcast<u32>(x);
  return bf16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
#endif

template <class T> RF_INLINE T rf_widen(T x) { return x; }
RF_INLINE float rf_widen(bf16 x) { return rf_bitcast<float>(u32(x) << 16); }

template <class T, class Wide> RF_INLINE T rf_narrow(Wide x) { return T(x); }
template <> RF_INLINE f16 rf_narrow<f16, float>(float x) { return rf_to_f16(x); }
template <> RF_INLINE bf16 rf_narrow<bf16, float>(float x) { return rf_to_bf16(x); }

RF_INLINE float rf_round_f16(float x) { return rf_widen(rf_to_f16(x)); }
RF_INLINE float rf_round_bf16(float x) { return rf_widen(rf_to_bf16(x)); }

// Float to integer. `fmax` turns NaN into the least integer.
template <class To, class From> RF_INLINE To rf_saturate(To, From x) {
  constexpr To most = Bits<To>(-1) >> (To(-1) < To(1)), least = ~most;
  return x >= From(most) ? most : To(fmax(x, From(least)));
}

template <class To, class From> RF_INLINE To rf_cast(From x) {
  constexpr bool to_integer = To(0.5) == To(0), from_float = From(0.5) * 2 == 1;
  if constexpr (to_integer && from_float) return rf_saturate(To(), x);
  else return To(x);
}

#ifdef RF_HAS_LOW_WORD
template <> RF_INLINE i32 rf_cast<i32, i64>(i64 x) { return rf_low_word(x); }
template <> RF_INLINE i32 rf_cast<i32, u64>(u64 x) { return rf_low_word(x); }
#endif

// Integers wrap, and division never traps.
template <class T> RF_INLINE T rf_add(T a, T b) { return Bits<T>(a) + Bits<T>(b); }
template <class T> RF_INLINE T rf_sub(T a, T b) { return Bits<T>(a) - Bits<T>(b); }
template <class T> RF_INLINE T rf_mul(T a, T b) { return Bits<T>(a) * Bits<T>(b); }
template <class T> RF_INLINE T rf_shl(T a, T b) { return Bits<T>(a) << b; }
template <class T> RF_INLINE T rf_neg(T a) { return rf_sub(T(0), a); }
template <class T> RF_INLINE T rf_abs(T a) { return a < 1 ? rf_neg(a) : a; }
template <class T> RF_INLINE bool rf_below(T i, T n) { return Bits<T>(i) < Bits<T>(n); }
template <class T> RF_INLINE bool rf_may_trap(T divisor) { return divisor < 1 && divisor + 1 >= 0; }
template <class T> RF_INLINE T rf_quot(T a, T b) { return rf_may_trap(b) ? rf_neg(a) : a / b; }
template <class T> RF_INLINE T rf_rem(T a, T b) { return rf_may_trap(b) ? 0 : a % b; }
template <class T> RF_INLINE T rf_popcount(T a) { return sizeof(T) == 4 ? __popc(a) : __popcll(a); }

RF_INLINE float rf_abs(float x) { return fabsf(x); }
RF_INLINE double rf_abs(double x) { return fabs(x); }
RF_INLINE float rf_sigmoid(float x) { return rf_fast_div(1, 1 + expf(-x)); }
RF_INLINE double rf_sigmoid(double x) { return 1 / (1 + exp(-x)); }

#ifndef RF_HAS_RSQRT_OF_NORMAL
RF_INLINE float rf_rsqrt_of_normal(float x) { return rsqrtf(x); }
#endif

RF_INLINE double rf_rough_div(double a, double b) { return a / b; }
#ifndef RF_HAS_ROUGH_DIV
RF_INLINE float rf_rough_div(float a, float b) { return a / b; }
#endif

#ifndef RF_HAS_HASTY
RF_INLINE float rf_hasty_div(float a, float b) { return a / b; }
RF_INLINE float rf_hasty_sqrt(float x) { return sqrtf(x); }
#endif

template <class T> RF_COLD T rf_long_fmod(T a, T b) { return fmod(a, b); }

// While the quotient is a small integer it is at most one too large, and the fma is exact.
template <class T> RF_INLINE T rf_fmod(T a, T b) {
  const T small = sizeof(T) == 4 ? 0x1p23 : 0x1p52, divisor = fabs(b);
  const T quotient = trunc(fabs(a) / divisor);
  const T rest = fma(-quotient, divisor, fabs(a));
  if (divisor == 1) return copysign(rest, a);
  if (!(quotient < small && rest == rest)) return rf_long_fmod(a, b);
  return copysign(rest < 0 ? rest + divisor : rest, a);
}

// For work that ends in half precision.
RF_INLINE float rf_fast_exp(float x) { return __expf(x); }
#ifndef RF_HAS_FAST_ACTIVATIONS
RF_INLINE float rf_fast_tanh(float x) { return tanhf(x); }
RF_INLINE float rf_fast_sigmoid(float x) { return rf_fast_div(1, 1 + __expf(-x)); }
#endif
RF_INLINE double rf_fast_exp(double x) { return exp(x); }
RF_INLINE double rf_fast_tanh(double x) { return tanh(x); }
RF_INLINE double rf_fast_sigmoid(double x) { return rf_sigmoid(x); }
RF_INLINE double rf_fast_div(double a, double b) { return a / b; }

// Every atomic on every type: by compare-and-swap, unless an instruction does the same.
// The compiler picks an instruction's form without a result where the result is unused.

// An integer operand wraps to the element's type first. A float keeps its precision.
template <class T, class Wide> RF_INLINE T rf_operand(T, Wide x) { return T(x); }
RF_INLINE float rf_operand(f16, float x) { return x; }
RF_INLINE float rf_operand(bf16, float x) { return x; }

#define RF_RULE(Name, result)                                               \
  struct Name {                                                             \
    template <class T, class Wide> RF_INLINE T operator()(T element, Wide operand) const { \
      const auto old = rf_widen(element), x = rf_operand(element, operand); \
      return rf_narrow<T>(result);                                          \
    }                                                                       \
  };

namespace rf {
template <class T> RF_INLINE T sum(T a, T b) { return a + b; }
RF_INLINE i32 sum(i32 a, i32 b) { return rf_add(a, b); }
RF_INLINE i64 sum(i64 a, i64 b) { return rf_add(a, b); }

RF_RULE(Add, sum(old, x))
RF_RULE(Max, x > old ? x : old)
RF_RULE(Min, x < old ? x : old)
RF_RULE(Nanmax, x > old || (old != old && x == x) ? x : old)
RF_RULE(Nanmin, x < old || (old != old && x == x) ? x : old)
RF_RULE(And, old & x)
RF_RULE(Or, old | x)
RF_RULE(Xor, old ^ x)
RF_RULE(Inc, old >= x ? 0 : old + 1)
RF_RULE(Dec, old == 0 || old > x ? x : sum(old, decltype(old)(-1)))
RF_RULE(Exch, x)

struct Cas {
  template <class T, class Wide> RF_INLINE T operator()(T element, Wide expected, Wide x) const {
    return rf_widen(element) == rf_operand(element, expected) ? rf_narrow<T>(x) : element;
  }
};
}  // namespace rf

// For memory that no other thread sees.
template <class Rule, class T, class... Wide>
RF_INLINE auto rf_update(Rule rule, T* address, Wide... operands) {
  const T old = *address;
  *address = rule(old, operands...);
  return rf_widen(old);
}

// An element of one or two bytes is swapped as part of the aligned word that holds it.
template <class Rule, class T, class... Wide>
RF_INLINE auto rf_atomic(Rule rule, T* address, Wide... operands) {
  typedef typename BitsOfSize<sizeof(T) == 8 ? 8 : 4>::type Word;
  const u32 skipped = sizeof(T) < 4 ? u64(address) % 4 : 0, shift = 8 * skipped;
  Word* const word = (Word*)((char*)address - skipped);
  Word seen = *(volatile Word*)word;
  while (true) {
    const Bits<T> bits = seen >> shift;
    const T old = rf_bitcast<T>(bits);
    const Word change = Word(bits ^ rf_bitcast<Bits<T>>(rule(old, operands...))) << shift;
    const Word found = change ? atomicCAS(word, seen, seen ^ change) : seen;
    if (found == seen) return rf_widen(old);
    seen = found;
  }
}

#define RF_NATIVE(Rule, function, T, As, Wide)                \
  RF_INLINE T rf_atomic(rf::Rule, T* address, Wide operand) { \
    return function((As*)address, As(operand));               \
  }

#define RF_NATIVE_INTEGER(T, Wide)                                                \
  RF_NATIVE(Add, atomicAdd, T, Bits<T>, Wide)                                     \
  RF_NATIVE(And, atomicAnd, T, Bits<T>, Wide)                                     \
  RF_NATIVE(Or, atomicOr, T, Bits<T>, Wide)                                       \
  RF_NATIVE(Xor, atomicXor, T, Bits<T>, Wide)                                     \
  RF_NATIVE(Exch, atomicExch, T, Bits<T>, Wide)                                   \
  RF_NATIVE(Max, atomicMax, T, T, Wide)                                           \
  RF_NATIVE(Min, atomicMin, T, T, Wide)                                           \
  RF_INLINE T rf_atomic(rf::Cas, T* address, Wide expected, Wide operand) {       \
    return atomicCAS((Bits<T>*)address, Bits<T>(expected), Bits<T>(operand));     \
  }

RF_NATIVE_INTEGER(i32, i64)
RF_NATIVE_INTEGER(u32, i64)
RF_NATIVE_INTEGER(i64, i64)
RF_NATIVE_INTEGER(u64, u64)
RF_NATIVE(Inc, atomicInc, u32, u32, i64)
RF_NATIVE(Dec, atomicDec, u32, u32, i64)

// AMD's compiler makes these a swap loop on chips whose instruction can drop an update. NVIDIA's
// float32 instruction flushes subnormals in global memory, for PyTorch's own kernels too.
RF_NATIVE(Add, atomicAdd, float, float, float)
RF_NATIVE(Add, atomicAdd, double, double, double)
RF_NATIVE(Exch, atomicExch, float, float, float)

RF_INLINE double rf_atomic(rf::Exch, double* address, double operand) {
  return rf_bitcast<double>(atomicExch((u64*)address, rf_bitcast<u64>(operand)));
}

// Two adds to elements that are probably adjacent. Memory takes as long for one add as for all
// those of an instruction that fall close together, so two lanes share each lane's pair.
template <class T, class Index, class Wide>
RF_INLINE void rf_add_pair(T* array, Index i, Wide x, Index j, Wide y) {
#ifdef RF_HAS_LANE_SWAP
  if (rf_whole_warp_is_here()) {
    const bool is_odd = rf_lane_is_odd();
    const Index place = rf_swap_with_neighbour(is_odd ? i : j);
    const Wide addend = rf_swap_with_neighbour(is_odd ? x : y);
    if (is_odd) i = place, x = addend;
    else j = place, y = addend;
  }
#endif
  rf_atomic(rf::Add(), array + i, x);
  rf_atomic(rf::Add(), array + j, y);
}

// How threads meet, and how one reports a failed check.

RF_INLINE void rf_barrier() { __syncthreads(); }
RF_INLINE void rf_fence() { __threadfence(); }

// The value of another thread in the same hardware warp, by its lane modulo the width.
template <class T> RF_INLINE T rf_shuffle(T value, i32 thread) {
  const u64 bits = rf_bitcast<Bits<T>>(value);
  u64 other = rf_shuffle_word(u32(bits), thread);
  if constexpr (sizeof(T) == 8) other |= u64(rf_shuffle_word(u32(bits >> 32), thread)) << 32;
  return rf_bitcast<T>(Bits<T>(other));
}

// faults.py mirrors these two. The record is in the host's memory, where every launch can look at
// it for free. The claim is in the device's, where a million failing threads cost little.
struct FaultRecord {
  i64 kernel;  // 0 while there is no fault.
  i64 check;
  i64 details[126];
};

struct Faults {
  u32* claim;  // The kernel that failed last, or 0. The thread that finds 0 writes the record.
  volatile FaultRecord* record;
  i64 kernel;
};

RF_INLINE bool rf_has_failed(Faults faults) {
  return *(volatile u32*)faults.claim == faults.kernel;
}

// The host waits for the device before it reads the record. A fence here would do harm:
// in a kernel that has one, NVIDIA's compiler waits for the unused result of every atomic.
template <class... Details> RF_COLD void rf_record(Faults faults, i32 check, Details... details) {
  static_assert(sizeof...(details) * sizeof(i64) <= sizeof(FaultRecord::details), "too many");
  if (rf_has_failed(faults) || atomicExch(faults.claim, u32(faults.kernel))) return;
  volatile i64* next = faults.record->details;
  (void(*next++ = details), ...);
  faults.record->check = check;
  faults.record->kernel = faults.kernel;
}

template <class... Details> RF_INLINE void rf_fail(Faults faults, i32 check, Details... details) {
  rf_record(faults, check, i64(details)...);
}

// A loop might be waiting for a thread that has failed, so now and then it looks.
RF_INLINE bool rf_abandoned(Faults faults, i64 iteration) {
  return u32(iteration + 1) % 4096 == 0 && rf_has_failed(faults);
}

// Consecutive elements, which move in the widest pieces that their address allows.

template <class T, int Length> struct Run {
  static constexpr int bytes = Length * sizeof(T);
  static constexpr int piece_bytes = bytes % 16 == 0 ? 16 : bytes & -bytes;
  static constexpr int per_piece = piece_bytes / sizeof(T);
  struct alignas(piece_bytes) Piece { T at[per_piece]; };

  T at[Length];
};

template <int Length, class T> RF_INLINE Run<T, Length> rf_load_run(const T* first) {
  using Whole = Run<T, Length>;
  Whole run;
  if (u64(first) % Whole::piece_bytes == 0) {
#pragma unroll
    for (int start = 0; start < Length; start += Whole::per_piece) {
      const typename Whole::Piece piece = *(const typename Whole::Piece*)(first + start);
#pragma unroll
      for (int k = 0; k < Whole::per_piece; ++k) run.at[start + k] = piece.at[k];
    }
  } else {
#pragma unroll
    for (int k = 0; k < Length; ++k) run.at[k] = first[k];
  }
  return run;
}

template <int Length, class T> RF_INLINE void rf_store_run(T* first, const Run<T, Length> run) {
  using Whole = Run<T, Length>;
  if (u64(first) % Whole::piece_bytes == 0) {
#pragma unroll
    for (int start = 0; start < Length; start += Whole::per_piece) {
      typename Whole::Piece piece;
#pragma unroll
      for (int k = 0; k < Whole::per_piece; ++k) piece.at[k] = run.at[start + k];
      *(typename Whole::Piece*)(first + start) = piece;
    }
  } else {
#pragma unroll
    for (int k = 0; k < Length; ++k) first[k] = run.at[k];
  }
}

RF_KERNEL void rf_kernel(
    const Faults faults,
    const float* __restrict__ a0,
    float* __restrict__ a1,
    const i64 v2,
    const i64 v3,
    const i64 v4,
    const i64 v5) {
  i32 v6 = i32(blockIdx.y);
  i32 v7 = v6 & 31;
  i32 v8 = v6 - v7;
  i32 v9 = i32(gridDim.y);
  i32 v10 = v9 - v8;
  bool v11 = 32 < v10;
  i32 v12 = v11 ? 32 : v10;
  bool v13 = v12 < 1;
  i32 v14 = v13 ? 1 : v12;
  i32 v15 = i32(gridDim.x);
  i32 v16 = v7 * v15;
  i32 v17 = i32(blockIdx.x);
  i32 v18 = v16 + v17;
  i32 v19 = rf_quot(v18, v14);
  i32 v20 = v19 * v14;
  i32 v21 = v18 - v20;
  bool v22 = v21 != 0;
  bool v23 = v21 < 0;
  bool v24 = v14 < 0;
  bool v25 = v23 ^ v24;
  bool v26 = v22 & v25;
  i32 v27 = v19 + (-1);
  i32 v28 = v26 ? v27 : v19;
  bool v29 = 1048575 < v28;
  i32 v30 = v29 ? 1048575 : v28;
  // line 19
  i32 v31 = i32(blockDim.x);
  i32 v32 = v30 * v31;
  i32 v33 = i32(threadIdx.x);
  i32 v34 = v32 + v33;
  i64 v35 = rf_cast<i64>(v34);
  // line 20
  i32 v36 = rf_cast<i32>(v3);
  bool v37 = 32 <= v36;
  if (v37) {
    // line 22
    i32 v38 = rf_cast<i32>(v2);
    bool v39 = rf_below(v34, v38);
    float v40;
    if (v39) {
      i32 v41 = rf_cast<i32>(v4);
      i32 v42 = v34 * v41;
      float v43 = a0[v42];
      i32 v44 = v42 + 2;
      float v45 = a0[v44];
      i32 v46 = v42 + 4;
      float v47 = a0[v46];
      i32 v48 = v42 + 6;
      float v49 = a0[v48];
      i32 v50 = v42 + 8;
      float v51 = a0[v50];
      i32 v52 = v42 + 10;
      float v53 = a0[v52];
      i32 v54 = v42 + 12;
      float v55 = a0[v54];
      i32 v56 = v42 + 14;
      float v57 = a0[v56];
      // line 23
      float v58 = v43 + 0.0f;
      float v59 = v58 + v45;
      float v60 = v59 + v47;
      float v61 = v60 + v49;
      float v62 = v61 + v51;
      float v63 = v62 + v53;
      float v64 = v63 + v55;
      float v65 = v64 + v57;
      // line 22
      i32 v66 = v42 + 16;
      float v67 = a0[v66];
      i32 v68 = v42 + 18;
      float v69 = a0[v68];
      i32 v70 = v42 + 20;
      float v71 = a0[v70];
      i32 v72 = v42 + 22;
      float v73 = a0[v72];
      i32 v74 = v42 + 24;
      float v75 = a0[v74];
      i32 v76 = v42 + 26;
      float v77 = a0[v76];
      i32 v78 = v42 + 28;
      float v79 = a0[v78];
      i32 v80 = v42 + 30;
      float v81 = a0[v80];
      // line 23
      float v82 = v65 + v67;
      float v83 = v82 + v69;
      float v84 = v83 + v71;
      float v85 = v84 + v73;
      float v86 = v85 + v75;
      float v87 = v86 + v77;
      float v88 = v87 + v79;
      float v89 = v88 + v81;
      v40 = v89;
    }
    else {
      v40 = 0.0f;
    }
    // line 22
    i32 v90 = v39 ? 32 : 0;
    i32 v91 = 32 - v90;
    bool v92 = rf_below(v35, v2);
    float v93;
    if (v92) {
      float v94 = v40;
      for (i32 v95 = 0; v95 < v91; ++v95) {
        float v96 = v94;
        i32 v97 = v90 + v95;
        // line 23
        i32 v98 = v97 & 1;
        bool v99 = v98 == 0;
        float v100;
        if (v99) {
          // line 24
          i32 v101 = rf_cast<i32>(v4);
          i32 v102 = v34 * v101;
          i32 v103 = v102 + v97;
          float v104 = a0[v103];
          float v105 = v96 + v104;
          v100 = v105;
        }
        else {
          v100 = v96;
        }
        v94 = v100;
      }
      v93 = v94;
    }
    else {
      // line 22
      float v106 = v40;
      for (i32 v107 = 0; v107 < v91; ++v107) {
        float v108 = v106;
        i32 v109 = v90 + v107;
        // line 23
        i32 v110 = v109 & 1;
        bool v111 = v110 == 0;
        float v112;
        if (v111) {
          // line 24
          if (RF_UNLIKELY(!v39)) return rf_fail(faults, 0, v35, v2, v3);
          i32 v114 = rf_cast<i32>(v4);
          i32 v115 = v34 * v114;
          i32 v116 = v115 + v109;
          float v117 = a0[v116];
          float v118 = v108 + v117;
          v112 = v118;
        }
        else {
          v112 = v108;
        }
        v106 = v112;
      }
      v93 = v106;
    }
    // line 25
    i32 v119 = rf_cast<i32>(v5);
    bool v120 = rf_below(v34, v119);
    if (RF_UNLIKELY(!v120)) return rf_fail(faults, 1, v35, v5);
    a1[v34] = v93;
  }
}
