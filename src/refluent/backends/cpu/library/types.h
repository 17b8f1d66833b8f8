// `vT` is a vector of RF_LANES values of type `T`. A 32-bit one fills a register. A 64-bit one is
// a pair of `hT` registers, because compilers make poor code for vectors wider than the machine's.
// A `vbool` is a mask: each lane is 0 or -1.

#define RF_INLINE static inline __attribute__((always_inline))
#define RF_SMALL static inline
#define RF_OUTLINE static __attribute__((noinline))
#ifdef _WIN32
#define RF_EXPORT __attribute__((dllexport))
#else
#define RF_EXPORT __attribute__((visibility("default")))
#endif
#define RF_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define RF_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define RF_VECTOR(T, count) T __attribute__((vector_size(sizeof(T) * (count))))
#define RF_LANE(T, vector, lane) ((T *)&(vector))[lane]
#define RF_PREFETCH_NEXT(address) __builtin_prefetch((const char *)(address) + 64)
// Reloading a vector's lanes takes fewer instructions than extracting them from its register.
#define RF_THROUGH_MEMORY(vector) __asm__("" : "+m"(vector))
#define RF_EACH_LANE for (int lane = 0; lane < RF_LANES; lane++)
#define RF_EACH_SET_LANE(bits) \
    for (u32 left = (bits), lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)
#define RF_ALL_LANES ((1u << RF_LANES) - 1)
#define RF_INFINITY __builtin_inff()
#define RF_NAN __builtin_nanf("")

// A program with many uses of these longer helpers has them called, or it would be slow to compile.
#ifndef RF_MATHS
#define RF_MATHS RF_INLINE
#endif
#ifndef RF_ACCESS
#define RF_ACCESS RF_INLINE
#endif

#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#if defined(__FMA__) || defined(__aarch64__)
#define RF_HAS_FMA 1
#else
#define RF_HAS_FMA 0
#endif
#define RF_SSE (RF_LANES == 4 && __SSE2__)
#define RF_AVX2 (RF_LANES == 8 && __AVX2__)
#define RF_AVX512 (RF_LANES == 16 && __AVX512F__)
#define RF_NEON (RF_LANES == 4 && __aarch64__)

// `f(lane)` for the lanes of the lower half of a vector, or of the upper.
#if RF_LANES == 4
#define RF_LOWER(f) f(0), f(1)
#define RF_UPPER(f) f(2), f(3)
#elif RF_LANES == 8
#define RF_LOWER(f) f(0), f(1), f(2), f(3)
#define RF_UPPER(f) f(4), f(5), f(6), f(7)
#else
#define RF_LOWER(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#define RF_UPPER(f) f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#endif
#define RF_WHOLE(f) RF_LOWER(f), RF_UPPER(f)
#define RF_X(lane) x
#define RF_X_AT(lane) x[lane]
#define RF_FETCH(lane) array[RF_LANE(u32, at, lane)]
#define RF_SAME(lane) lane
#define RF_TWICE(lane) 2 * lane
#define RF_HALVE(lane) lane / 2
#ifdef __clang__
#define RF_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define RF_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi32){__VA_ARGS__})
#endif

typedef _Bool bool;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16, f16, bf16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

typedef RF_VECTOR(i8, RF_LANES) vi8;
typedef RF_VECTOR(i16, RF_LANES) vi16;
typedef RF_VECTOR(i32, RF_LANES) vi32;
typedef RF_VECTOR(u8, RF_LANES) vu8;
typedef RF_VECTOR(u16, RF_LANES) vu16;
typedef RF_VECTOR(u32, RF_LANES) vu32;
typedef RF_VECTOR(f32, RF_LANES) vf32;
typedef RF_VECTOR(i64, RF_LANES / 2) hi64;
typedef RF_VECTOR(u64, RF_LANES / 2) hu64;
typedef RF_VECTOR(f64, RF_LANES / 2) hf64;
typedef struct { hi64 lower, upper; } vi64;
typedef struct { hu64 lower, upper; } vu64;
typedef struct { hf64 lower, upper; } vf64;
typedef struct { vf32 at[4]; } rf_fours;
#define RF_FOUR(rows, lane) ((f32 *)&(rows).at[lane % 4] + (lane & ~3))
typedef vu16 vf16, vbf16;
typedef vi32 vbool;
