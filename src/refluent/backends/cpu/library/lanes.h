// Making vectors, testing masks, choosing between lanes and summing them.

// for T in i32 u32 f32
RF_INLINE v$T rf_splat_v$T($T x) { return (v$T){RF_WHOLE(RF_X)}; }

// for T in i64 u64 f64
RF_INLINE v$T rf_splat_v$T($T x) { return (v$T){{RF_LOWER(RF_X)}, {RF_UPPER(RF_X)}}; }

RF_INLINE vbool rf_splat_vbool(bool x) { return rf_splat_vi32(-(i32)x); }

// `first`, `first + stride`, `first + 2 * stride`...
RF_INLINE vi32 rf_ramp_vi32(i32 first, i32 stride) {
    return first + (vi32){RF_WHOLE(RF_SAME)} * stride;
}

// for T in i64 u64
RF_INLINE v$T rf_ramp_v$T($T first, $T stride) {
    h$T lower = {RF_LOWER(RF_SAME)}, upper = {RF_UPPER(RF_SAME)};
    return (v$T){first + lower * stride, first + upper * stride};
}

// for T in i32 f32
RF_INLINE $T rf_lane_v$T(v$T x, int lane) { return x[lane]; }

// for T in i64 u64 f64
RF_INLINE $T rf_lane_v$T(v$T x, int lane) {
    return lane < RF_LANES / 2 ? x.lower[lane] : x.upper[lane - RF_LANES / 2];
}

RF_INLINE bool rf_lane_vbool(vbool x, int lane) { return x[lane]; }

// Bit `k` is lane `k` of the mask.
RF_INLINE u32 rf_bits(vbool mask) {
#if RF_AVX2
    return __builtin_ia32_movmskps256((vf32)mask);
#elif RF_SSE
    return __builtin_ia32_movmskps((vf32)mask);
#elif RF_AVX512
    return __builtin_ia32_cmpd512_mask(mask, (vi32){0}, 4 /* not equal */, -1);
#elif RF_NEON
    u32 bits;
    __asm__("addv %s0, %1.4s" : "=w"(bits) : "w"(mask & (vi32){1, 2, 4, 8}));
    return bits;
#else
    u32 bits = 0;
    RF_EACH_LANE bits |= mask[lane] & 1 << lane;
    return bits;
#endif
}

#define rf_any(mask) (rf_bits(mask) != 0)

#define rf_all(mask) (rf_bits(mask) == RF_ALL_LANES)

// Whether the condition holds in every lane of the mask.
RF_INLINE bool rf_covers(vbool condition, vbool mask) {
#if RF_AVX2
    return __builtin_ia32_vtestcps256((vf32)condition, (vf32)mask);
#else
    return !rf_any(mask & ~condition);
#endif
}

#define rf_first(mask) __builtin_ctz(rf_bits(mask))

#define rf_last(mask) (31 - __builtin_clz(rf_bits(mask)))

RF_INLINE vbool rf_first_lanes(i32 count) { return rf_ramp_vi32(0, 1) < count; }

// The mask with 64 bits for each lane.
RF_INLINE vi64 rf_widen_mask(vbool mask) {
    return (vi64){(hi64)RF_SHUFFLE(mask, mask, RF_WHOLE(RF_HALVE)),
                  (hi64)RF_SHUFFLE(mask, mask, RF_WHOLE(RF_LANES / 2 + RF_HALVE))};
}

// The low 32 bits of each lane of two registers.
RF_INLINE vi32 rf_pack(vi32 lower, vi32 upper) {
    return RF_SHUFFLE(lower, upper, RF_WHOLE(RF_TWICE));
}

// for T in bool i32 f32
RF_INLINE v$T rf_select_v$T(vbool mask, v$T a, v$T b) {
#if RF_AVX2 && !__clang__
    return (v$T)__builtin_ia32_blendvps256((vf32)b, (vf32)a, (vf32)mask);
#else
    return (v$T)((mask & (vi32)a) | (~mask & (vi32)b));
#endif
}

// for T in i64 u64 f64
RF_INLINE v$T rf_select_v$T(vbool mask, v$T a, v$T b) {
    vi64 wide = rf_widen_mask(mask);
    return (v$T){(h$T)((wide.lower & (hi64)a.lower) | (~wide.lower & (hi64)b.lower)),
                 (h$T)((wide.upper & (hi64)a.upper) | (~wide.upper & (hi64)b.upper))};
}

// for T:X in i32:vpminsd f32:vminps
RF_INLINE v$T rf_lesser_v$T(v$T a, v$T b) {
#if RF_AVX2 && !__clang__
    __asm__("$X %2, %1, %0" : "=x"(a) : "x"(a), "xm"(b));
    return a;
#else
    return rf_select_v$T(a < b, a, b);
#endif
}

// for T:X in i32:vpmaxsd f32:vmaxps
RF_INLINE v$T rf_greater_v$T(v$T a, v$T b) {
#if RF_AVX2 && !__clang__
    __asm__("$X %2, %1, %0" : "=x"(a) : "x"(a), "xm"(b));
    return a;
#else
    return rf_select_v$T(a > b, a, b);
#endif
}

// for T in i32 f32
// Zero outside the mask.
RF_INLINE v$T rf_keep_v$T(vbool mask, v$T x) { return (v$T)(mask & (vi32)x); }

// for T in i64 f64
RF_INLINE v$T rf_keep_v$T(vbool mask, v$T x) { return rf_select_v$T(mask, x, (v$T){{0}}); }

// for T in i32 f32
RF_INLINE v$T rf_sum_fours_v$T(v$T x) {
#if RF_LANES > 8
    x += RF_SHUFFLE(x, x, RF_WHOLE(8 ^ RF_SAME));
#endif
#if RF_LANES > 4
    x += RF_SHUFFLE(x, x, RF_WHOLE(4 ^ RF_SAME));
#endif
    return x;  // Each group of four lanes has the sum of all the groups.
}

// for T in i32 f32
RF_INLINE $T rf_sum_v$T(v$T x) {
    x = rf_sum_fours_v$T(x);
    x += RF_SHUFFLE(x, x, RF_WHOLE(2 ^ RF_SAME));
    x += RF_SHUFFLE(x, x, RF_WHOLE(1 ^ RF_SAME));
    return x[0];
}

// for T in i64 f64
RF_INLINE $T rf_sum_v$T(v$T x) {
    h$T both = x.lower + x.upper;
    $T sum = both[0];
    for (int lane = 1; lane < RF_LANES / 2; lane++) sum += both[lane];
    return sum;
}

// for T in i32 i64
// Of the lanes in the mask, and 0.
RF_OUTLINE $T rf_greatest_v$T(v$T x, vbool mask) {
    $T greatest = 0;
    RF_EACH_SET_LANE(rf_bits(mask))
        if (RF_LANE($T, x, lane) > greatest) greatest = RF_LANE($T, x, lane);
    return greatest;
}
