// Loads and stores of the types that arrays hold. No lane outside a mask touches memory.
// A run is a vector's worth of consecutive elements.

// for T in i8 i16 i32 u8 u16 u32 f16 bf16 f32
RF_INLINE v$T rf_load_v$T(const $T *run) {
    typedef v$T __attribute__((aligned(1))) unaligned;
    return *(const unaligned *)run;
}

// for T in i64 u64 f64
RF_INLINE v$T rf_load_v$T(const $T *run) {
    typedef h$T __attribute__((aligned(1))) unaligned;
    return (v$T){((const unaligned *)run)[0], ((const unaligned *)run)[1]};
}

// for T in i8 i16 i32 u8 u16 u32 f16 bf16 f32
RF_INLINE void rf_store_v$T($T *run, v$T x) {
    typedef v$T __attribute__((aligned(1))) unaligned;
    *(unaligned *)run = x;
}

// for T in i64 u64 f64
RF_INLINE void rf_store_v$T($T *run, v$T x) {
    typedef h$T __attribute__((aligned(1))) unaligned;
    ((unaligned *)run)[0] = x.lower;
    ((unaligned *)run)[1] = x.upper;
}

// for T in i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64; I in i32 i64
RF_OUTLINE v$T rf_gather_each_v$T_v$I(const $T *array, v$I index, u32 bits) {
    v$T x = {0};
    RF_EACH_SET_LANE(bits) RF_LANE($T, x, lane) = array[RF_LANE($I, index, lane)];
    return x;
}

// for T in i32 u32 f32
RF_INLINE v$T rf_gather_v$T_vi32(const $T *array, vi32 index, vbool mask) {
#if RF_AVX2 && __clang__
    return (v$T)__builtin_ia32_gatherd_ps256((vf32){0}, (const f32 *)array, index, (vf32)mask, 4);
#elif RF_AVX2
    return (v$T)__builtin_ia32_gathersiv8sf((vf32){0}, (const f32 *)array, index, (vf32)mask, 4);
#else
    return rf_gather_each_v$T_vi32(array, index, rf_bits(mask));
#endif
}

// for T in i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64; I in i32 i64
#define rf_gather_v$T_v$I(array, index, mask) rf_gather_each_v$T_v$I(array, index, rf_bits(mask))

// for T in i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64; I in i32 i64
RF_OUTLINE void rf_scatter_v$T_v$I($T *array, v$I index, v$T x, vbool mask) {
    RF_EACH_SET_LANE(rf_bits(mask)) array[RF_LANE($I, index, lane)] = RF_LANE($T, x, lane);
}

// for T in i32 u32 f32
RF_INLINE v$T rf_load_run_v$T(const $T *run, vbool mask) {
#if RF_AVX2
    return (v$T)__builtin_ia32_maskloadps256((const vf32 *)run, mask);
#else
    if (RF_LIKELY(rf_all(mask))) return rf_load_v$T(run);
    return rf_gather_v$T_vi32(run, rf_ramp_vi32(0, 1), mask);
#endif
}

// for T in i64 u64 f64
RF_INLINE v$T rf_load_run_v$T(const $T *run, vbool mask) {
#if RF_AVX2
    vi64 wide = rf_widen_mask(mask);
    return (v$T){(h$T)__builtin_ia32_maskloadpd256((const hf64 *)run, wide.lower),
                 (h$T)__builtin_ia32_maskloadpd256((const hf64 *)run + 1, wide.upper)};
#else
    if (RF_LIKELY(rf_all(mask))) return rf_load_v$T(run);
    return rf_gather_v$T_vi32(run, rf_ramp_vi32(0, 1), mask);
#endif
}

// for T in i8 i16 u8 u16 f16 bf16
RF_BULKY v$T rf_load_run_v$T(const $T *run, vbool mask) {
    if (RF_LIKELY(rf_all(mask))) return rf_load_v$T(run);
    return rf_gather_v$T_vi32(run, rf_ramp_vi32(0, 1), mask);
}

// for T in i32 u32 f32
// A masked store is many times slower than a whole one on some processors.
RF_BULKY void rf_store_run_v$T($T *run, v$T x, vbool mask) {
    if (RF_LIKELY(rf_all(mask))) return rf_store_v$T(run, x);
#if RF_AVX2
    __builtin_ia32_maskstoreps256((vf32 *)run, mask, (vf32)x);
#else
    rf_scatter_v$T_vi32(run, rf_ramp_vi32(0, 1), x, mask);
#endif
}

// for T in i8 i16 i64 u8 u16 u64 f16 bf16 f64
RF_BULKY void rf_store_run_v$T($T *run, v$T x, vbool mask) {
    if (RF_LIKELY(rf_all(mask))) return rf_store_v$T(run, x);
    rf_scatter_v$T_vi32(run, rf_ramp_vi32(0, 1), x, mask);
}

// Accesses whose indices are probably a run, or probably all the same, which they test.

// for I in i32 i64
RF_INLINE bool rf_has_stride_v$I(v$I index, $I stride, vbool mask) {
    return !rf_any(mask & rf_ne_v$I(index, rf_ramp_v$I(rf_lane_v$I(index, 0), stride)));
}

// for T in i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64; I in i32 i64
RF_BULKY v$T rf_load_if_run_v$T_v$I(const $T *array, v$I index, vbool mask) {
    if (RF_LIKELY(rf_has_stride_v$I(index, 1, mask)))
        return rf_load_run_v$T(array + rf_lane_v$I(index, 0), mask);
    return rf_gather_v$T_v$I(array, index, mask);
}

// for T in i32 i64 u32 u64 f32 f64; I in i32 i64
RF_BULKY v$T rf_load_if_same_v$T_v$I(const $T *array, v$I index, vbool mask) {
    if (RF_LIKELY(rf_has_stride_v$I(index, 0, mask)))
        return rf_splat_v$T(array[rf_lane_v$I(index, 0)]);
    return rf_gather_v$T_v$I(array, index, mask);
}

// for T in i8 i16 u8 u16 f16 bf16; I in i32 i64
#define rf_load_if_same_v$T_v$I(array, index, mask) rf_gather_v$T_v$I(array, index, mask)

// for T in i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64; I in i32 i64
RF_BULKY void rf_store_if_run_v$T_v$I($T *array, v$I index, v$T x, vbool mask) {
    if (RF_LIKELY(rf_has_stride_v$I(index, 1, mask)))
        return rf_store_run_v$T(array + rf_lane_v$I(index, 0), x, mask);
    rf_scatter_v$T_v$I(array, index, x, mask);
}
