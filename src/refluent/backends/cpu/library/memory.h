// Loads and stores of the types that arrays hold. A lane outside a mask never uses its index.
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

// for T in STORED; I in i32 i64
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

// for T in i64 u64 f64
// Lanes outside the mask fetch the first element, which is faster than skipping them.
RF_ACCESS v$T rf_gather_v$T_vi32(const $T *array, vi32 index, vbool mask) {
    vu32 at = (vu32)(index & mask);
    RF_THROUGH_MEMORY(at);
    return (v$T){{RF_LOWER(RF_FETCH)}, {RF_UPPER(RF_FETCH)}};
}

// for T in i8 i16 u8 u16 f16 bf16
RF_ACCESS v$T rf_gather_v$T_vi32(const $T *array, vi32 index, vbool mask) {
    vu32 at = (vu32)(index & mask);
    RF_THROUGH_MEMORY(at);
    return (v$T){RF_WHOLE(RF_FETCH)};
}

// for T in STORED; I in i32 i64
#define rf_gather_v$T_v$I(array, index, mask) rf_gather_each_v$T_v$I(array, index, rf_bits(mask))

// for T in STORED; I in i32 i64
RF_OUTLINE void rf_scatter_v$T_v$I($T *array, v$I index, v$T x, vbool mask) {
    RF_EACH_SET_LANE(rf_bits(mask)) array[RF_LANE($I, index, lane)] = RF_LANE($T, x, lane);
}

// for T in i32 u32 f32
RF_INLINE v$T rf_load_run_v$T(const $T *run, vbool mask) {
#if RF_AVX2
    RF_PREFETCH_NEXT(run);  // Some processors learn nothing from masked loads.
    return (v$T)__builtin_ia32_maskloadps256((const vf32 *)run, mask);
#else
    if (RF_LIKELY(rf_all(mask))) return rf_load_v$T(run);
    return rf_gather_each_v$T_vi32(run, rf_ramp_vi32(0, 1), rf_bits(mask));
#endif
}

// for T in i64 u64 f64
RF_INLINE v$T rf_load_run_v$T(const $T *run, vbool mask) {
#if RF_AVX2
    RF_PREFETCH_NEXT(run);
    vi64 wide = rf_widen_mask(mask);
    return (v$T){(h$T)__builtin_ia32_maskloadpd256((const hf64 *)run, wide.lower),
                 (h$T)__builtin_ia32_maskloadpd256((const hf64 *)run + 1, wide.upper)};
#else
    if (RF_LIKELY(rf_all(mask))) return rf_load_v$T(run);
    return rf_gather_each_v$T_vi32(run, rf_ramp_vi32(0, 1), rf_bits(mask));
#endif
}

// for T in i8 i16 u8 u16 f16 bf16
RF_ACCESS v$T rf_load_run_v$T(const $T *run, vbool mask) {
    if (RF_LIKELY(rf_all(mask))) return rf_load_v$T(run);
    return rf_gather_each_v$T_vi32(run, rf_ramp_vi32(0, 1), rf_bits(mask));
}

// for T in i32 u32 f32
// A masked store is many times slower than a whole one on some processors.
RF_ACCESS void rf_store_run_v$T($T *run, v$T x, vbool mask) {
    RF_PREFETCH_NEXT(run);  // In a loop down a column, that is where the next gang will store.
    if (RF_LIKELY(rf_all(mask))) return rf_store_v$T(run, x);
#if RF_AVX2
    __builtin_ia32_maskstoreps256((vf32 *)run, mask, (vf32)x);
#else
    rf_scatter_v$T_vi32(run, rf_ramp_vi32(0, 1), x, mask);
#endif
}

// for T in i8 i16 i64 u8 u16 u64 f16 bf16 f64
RF_ACCESS void rf_store_run_v$T($T *run, v$T x, vbool mask) {
    if (RF_LIKELY(rf_all(mask))) return rf_store_v$T(run, x);
    rf_scatter_v$T_vi32(run, rf_ramp_vi32(0, 1), x, mask);
}

// Accesses whose indices are probably a run, or probably all the same, which they test.

// for I in i32 i64
RF_INLINE bool rf_has_stride_v$I(v$I index, $I stride, vbool mask) {
    return rf_covers(rf_eq_v$I(index, rf_ramp_v$I(rf_lane_v$I(index, 0), stride)), mask);
}

// for T in STORED; I in i32 i64
RF_ACCESS v$T rf_load_if_run_v$T_v$I(const $T *array, v$I index, vbool mask) {
    if (RF_LIKELY(rf_has_stride_v$I(index, 1, mask)))
        return rf_load_run_v$T(array + rf_lane_v$I(index, 0), mask);
    return rf_gather_v$T_v$I(array, index, mask);
}

// for T in i32 i64 u32 u64 f32 f64; I in i32 i64
RF_ACCESS v$T rf_load_if_same_v$T_v$I(const $T *array, v$I index, vbool mask) {
    if (RF_LIKELY(rf_has_stride_v$I(index, 0, mask)))
        return rf_splat_v$T(array[rf_lane_v$I(index, 0)]);
    return rf_gather_v$T_v$I(array, index, mask);
}

// for T in i8 i16 u8 u16 f16 bf16; I in i32 i64
#define rf_load_if_same_v$T_v$I(array, index, mask) rf_gather_v$T_v$I(array, index, mask)

// for T in STORED; I in i32 i64
RF_ACCESS void rf_store_if_run_v$T_v$I($T *array, v$I index, v$T x, vbool mask) {
    if (RF_LIKELY(rf_has_stride_v$I(index, 1, mask)))
        return rf_store_run_v$T(array + rf_lane_v$I(index, 0), x, mask);
    rf_scatter_v$T_v$I(array, index, x, mask);
}

// One load fetches both elements of a pair. Lanes outside the mask fetch the array's first pair.
RF_ACCESS void rf_gather_pairs(const f32 *array, vi32 first, vi32 second, vbool mask,
                               vf32 *low, vf32 *high) {
#if RF_AVX2
    if (RF_LIKELY(rf_covers(second == first + 1, mask))) {
        typedef f64 __attribute__((aligned(4))) pair;
        vu32 at = (vu32)(first & mask);
        RF_THROUGH_MEMORY(at);
#define RF_PAIR(lane) *(const pair *)(array + RF_LANE(u32, at, lane))
        vf32 a = (vf32)(hf64){RF_PAIR(0), RF_PAIR(1), RF_PAIR(4), RF_PAIR(5)};
        vf32 b = (vf32)(hf64){RF_PAIR(2), RF_PAIR(3), RF_PAIR(6), RF_PAIR(7)};
        *low = RF_SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14);
        *high = RF_SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
        return;
    }
#endif
    *low = rf_gather_vf32_vi32(array, first, mask);
    *high = rf_gather_vf32_vi32(array, second, mask);
}
