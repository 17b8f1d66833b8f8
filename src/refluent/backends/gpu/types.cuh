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
