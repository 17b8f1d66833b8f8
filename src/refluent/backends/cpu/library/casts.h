// `rf_cast_S_T` converts from `S` to `T`. Floats truncate and saturate, and NaN becomes the least
// integer. Integers wrap.

// for S in f32 f64; T:L:H in i32:-0x1p31:0x7fffffff i64:-0x1p63:0x7fffffffffffffff u64:0.0:~0ull
RF_INLINE $T rf_cast_$S_$T($S x) { return x >= ($S)$H ? $H : x > $L ? ($T)x : ($T)$L; }

// for S in bool i32 i64 u64 f32 f64; T in bool i32 i64 u64 f32 f64
RF_INLINE $T rf_cast_$S_$T($S x) { return x; }

// for T in i32 i64 u64 f32 f64
RF_INLINE vbool rf_cast_v$T_vbool(v$T x) { return rf_ne_v$T(x, rf_splat_v$T(0)); }

// for T in i32 i64 u64 f32 f64
RF_INLINE v$T rf_cast_vbool_v$T(vbool x) { return rf_cast_vi32_v$T(-x); }

// for T in i32 f32
RF_INLINE v$T rf_cast_vi32_v$T(vi32 x) { return __builtin_convertvector(x, v$T); }

// for S:T:X in i32:i64:pmovsxdq u32:i64:pmovzxdq i32:u64:pmovsxdq i32:f64:cvtdq2pd f32:f64:cvtps2pd
RF_INLINE v$T rf_cast_v$S_v$T(v$S x) {
#if RF_AVX2 && !__clang__
    typedef RF_VECTOR($S, 4) half;
    vf32 whole = (vf32)x;
    half lower = (half)__builtin_ia32_ps_ps256(whole);
    half upper = (half)__builtin_ia32_vextractf128_ps256(whole, 1);
    v$T wide;
    __asm__("v$X %1, %0" : "=x"(wide.lower) : "x"(lower));
    __asm__("v$X %1, %0" : "=x"(wide.upper) : "x"(upper));
    return wide;
#else
    return (v$T){{RF_LOWER(RF_X_AT)}, {RF_UPPER(RF_X_AT)}};
#endif
}

// for T:X in i32:cvttpd2dq f32:cvtpd2ps
// For values that the narrower type can hold.
RF_INLINE v$T rf_narrow_vf64_v$T(vf64 wide) {
#if RF_AVX2 && !__clang__
    RF_VECTOR(f32, 4) lower = (RF_VECTOR(f32, 4))__builtin_ia32_$X256(wide.lower);
    RF_VECTOR(f32, 4) upper = (RF_VECTOR(f32, 4))__builtin_ia32_$X256(wide.upper);
    return (v$T)__builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(lower), upper, 1);
#else
    union { vf64 halves; RF_VECTOR(f64, RF_LANES) whole; } x = {wide};
    return __builtin_convertvector(x.whole, v$T);
#endif
}

#define rf_cast_vf64_vf32(x) rf_narrow_vf64_vf32(x)

RF_INLINE vi32 rf_cast_vf32_vi32(vf32 x) {
    vbool high = x >= 0x1p31f;
#if RF_AVX2
    vi32 truncated;  // Out of range, it is the least integer.
    __asm__("vcvttps2dq %1, %0" : "=x"(truncated) : "x"(x));
    return truncated ^ high;
#else
    x = rf_select_vf32((x > -0x1p31f) & ~high, x, rf_splat_vf32(-0x1p31f));
    return __builtin_convertvector(x, vi32) ^ high;
#endif
}

RF_MATHS vi32 rf_cast_vf64_vi32(vf64 x) {
    vf64 least = rf_splat_vf64(-0x1p31), greatest = rf_splat_vf64(0x7fffffff);
    x = rf_select_vf64(rf_lt_vf64(least, x), x, least);
    return rf_narrow_vf64_vi32(rf_select_vf64(rf_lt_vf64(x, greatest), x, greatest));
}

// for S in i64 u64
RF_INLINE vi32 rf_cast_v$S_vi32(v$S x) { return rf_pack((vi32)x.lower, (vi32)x.upper); }

// for S in i64 u64 f32 f64; T in i64 u64 f32 f64
RF_OUTLINE v$T rf_cast_each_v$S_v$T(v$S x) {
    v$T y;
    RF_EACH_LANE RF_LANE($T, y, lane) = rf_cast_$S_$T(RF_LANE($S, x, lane));
    return y;
}

// for S in f32 f64
// Few processors convert 64-bit integers in vectors, and few values need that many bits.
RF_MATHS vi64 rf_cast_v$S_vi64(v$S x) {
    vbool small = rf_lt_v$S(rf_abs_v$S(x), rf_splat_v$S(0x1p31));
    if (RF_UNLIKELY(!rf_all(small))) return rf_cast_each_v$S_vi64(x);
    return rf_cast_vi32_vi64(rf_cast_v$S_vi32(x));
}

// for T in f32 f64
RF_MATHS v$T rf_cast_vi64_v$T(vi64 x) {
    vi32 low = rf_cast_vi64_vi32(x);
    vbool small = rf_eq_vi64(rf_cast_vi32_vi64(low), x);
    if (RF_UNLIKELY(!rf_all(small))) return rf_cast_each_vi64_v$T(x);
    return rf_cast_vi32_v$T(low);
}

// for S:T in f32:u64 f64:u64 u64:f32 u64:f64
#define rf_cast_v$S_v$T(x) rf_cast_each_v$S_v$T(x)

// for S:T in i64:u64 u64:i64
#define rf_cast_v$S_v$T(x) rf_bitcast_v$S_v$T(x)

// for S in i32 i64 u64 f32 f64; T in i32 i64 u64 f32 f64
RF_INLINE $T rf_bitcast_$S_$T($S x) { return (union { $S from; $T to; }){x}.to; }

// for S in i32 f32; T in i32 f32
RF_INLINE v$T rf_bitcast_v$S_v$T(v$S x) { return (v$T)x; }

// for S in i64 u64 f64; T in i64 u64 f64
RF_INLINE v$T rf_bitcast_v$S_v$T(v$S x) { return (v$T){(h$T)x.lower, (h$T)x.upper}; }

// The types that only arrays have. A stored boolean is a `u8`.

// for S in i8 i16 u8 u16
RF_INLINE vi64 rf_cast_v$S_vi64(v$S x) {
    return rf_cast_vi32_vi64(__builtin_convertvector(x, vi32));
}

// for T in i8 i16 u8 u16 u32
RF_INLINE v$T rf_cast_vi64_v$T(vi64 x) {
    return __builtin_convertvector(rf_cast_vi64_vi32(x), v$T);
}

RF_INLINE vbool rf_cast_vu8_vbool(vu8 x) { return __builtin_convertvector(x, vi32) != 0; }

RF_INLINE vu8 rf_cast_vbool_vu8(vbool x) { return __builtin_convertvector(-x, vu8); }

RF_INLINE vf32 rf_cast_vbf16_vf32(vbf16 x) {
    return (vf32)(__builtin_convertvector(x, vu32) << 16);
}

RF_INLINE vbf16 rf_cast_vf32_vbf16(vf32 x) {
    vu32 bits = (vu32)x;
    vi32 nearest = (vi32)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    return __builtin_convertvector(rf_select_vi32(x == x, nearest, rf_splat_vi32(0x7fc0)), vbf16);
}

RF_INLINE vf32 rf_cast_vf16_vf32(vf16 x) {
#if (RF_AVX2 && __F16C__) || RF_AVX512
    vf32 wide;
    __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(x));
    return wide;
#else
    vi32 bits = __builtin_convertvector(x, vi32), magnitude = bits & 0x7fff;
    vi32 normal = (magnitude << 13) + (112 << 23);
    vf32 subnormal = rf_cast_vi32_vf32(magnitude) * 0x1p-24f;
    vi32 wide = rf_select_vi32(magnitude < 0x400, (vi32)subnormal, normal);
    return (vf32)(wide | ((magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

RF_INLINE vf16 rf_cast_vf32_vf16(vf32 x) {
#if (RF_AVX2 && __F16C__) || RF_AVX512
    vf16 narrow;
    __asm__("vcvtps2ph %2, %1, %0" : "=x"(narrow) : "x"(x), "n"(0 /* to nearest */));
    return narrow;
#else
    vf32 magnitude = rf_abs_vf32(x);
    vi32 bits = (vi32)magnitude;
    vi32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    vi32 subnormal = (vi32)(magnitude + 0.5f) & 0x7ff;  // A half has their spacing, so this rounds.
    vi32 narrow = rf_select_vi32(magnitude < 0x1p-14f, subnormal, normal);
    narrow = rf_select_vi32(magnitude < 65520.0f, narrow, 0x7c00 | ((x != x) & 0x200));
    return __builtin_convertvector(narrow | ((vi32)x >> 16 & 0x8000), vf16);
#endif
}

// for S:T in f16:f32 bf16:f32 f32:f16 f32:bf16
RF_INLINE $T rf_cast_$S_$T($S x) { return rf_cast_v$S_v$T((v$S){x})[0]; }

// for S:T in i8:i64 i16:i64 u8:i64 u16:i64 u32:i64 u8:bool bool:u8
RF_INLINE $T rf_cast_$S_$T($S x) { return x; }

// for T in i8 i16 u8 u16 u32
RF_INLINE $T rf_cast_i64_$T(i64 x) { return x; }

// for H in f16 bf16
RF_INLINE f32 rf_round_$H_f32(f32 x) { return rf_cast_$H_f32(rf_cast_f32_$H(x)); }

// for H in f16 bf16
RF_INLINE vf32 rf_round_$H_vf32(vf32 x) { return rf_cast_v$H_vf32(rf_cast_vf32_v$H(x)); }
