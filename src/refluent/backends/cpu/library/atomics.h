// Atomic operations. An array is `contended` if another processor may be using it; if it is not,
// plain loads and stores will do, as long as lanes take turns.

// for T in i64 u64 f32 f64; K:E in add:old+x and:old&x or:old|x xor:old^x exch:x
// What each kind of atomic leaves in place of `old`.
RF_SMALL $T rf_after_$K_$T($T old, $T x, $T y) { return $E; }

// for T in i64 u64 f32 f64; K:S in max:> min:<
RF_SMALL $T rf_after_$K_$T($T old, $T x, $T y) { return x $S old ? x : old; }

// for T in i64 u64 f32 f64; K:S in max:> min:<
RF_SMALL $T rf_after_nan$K_$T($T old, $T x, $T y) { return x $S old || old != old ? x : old; }

// for T in i64 u64
RF_SMALL $T rf_after_inc_$T($T old, $T x, $T y) { return old >= x ? 0 : old + 1; }

// for T in i64 u64
RF_SMALL $T rf_after_dec_$T($T old, $T x, $T y) { return old == 0 || old > x ? x : old - 1; }

// for T in i64 u64 f32 f64
RF_SMALL $T rf_after_cas_$T($T old, $T x, $T y) { return old == x ? y : old; }

// for S:T in ELEMENTS
RF_INLINE $T rf_atomic_$S($S *place, $T (*after)($T, $T, $T), $T x, $T y, bool contended) {
    $S old, new;
    if (($T)0.5 == 0) x = ($S)x;  // An integer wraps before it is compared.
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do {
        new = rf_cast_$T_$S(after(rf_cast_$S_$T(old), x, y));
        if (!contended) *place = new;
    } while (contended &&
             !__atomic_compare_exchange(place, &old, &new, 1, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return rf_cast_$S_$T(old);
}

// for S:T in ELEMENTS; I in i32 i64
RF_ACCESS v$T rf_atomic_v$S_v$I($S *array, v$I index, $T (*after)($T, $T, $T), v$T x, v$T y,
                               vbool mask, bool contended) {
    RF_EACH_SET_LANE(rf_bits(mask)) {
        $S *place = array + RF_LANE($I, index, lane);
        $T *operand = &RF_LANE($T, x, lane);
        *operand = rf_atomic_$S(place, after, *operand, RF_LANE($T, y, lane), contended);
    }
    return x;
}

// for T in i32 i64 f32 f64
// Adds that give nothing back, and so may be done in any order.
RF_OUTLINE void rf_add_atomically_$T($T *place, $T x) {
    $T old, sum;
    if (x == 0) return;
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do sum = old + x;
    while (!__atomic_compare_exchange(place, &old, &sum, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

// for T in i32 i64 f32 f64
RF_INLINE void rf_add_one_$T($T *place, $T x, bool contended) {
    if (RF_UNLIKELY(contended)) return rf_add_atomically_$T(place, x);
    *place += x;
}

// for T in i32 i64 f32 f64; I in i32 i64
RF_OUTLINE void rf_add_each_v$T_v$I($T *array, v$I index, v$T x, vbool mask) {
    RF_EACH_SET_LANE(rf_bits(mask))
        rf_add_atomically_$T(array + RF_LANE($I, index, lane), RF_LANE($T, x, lane));
}

// for T in i32 i64 f32 f64
RF_ACCESS void rf_add_run_v$T($T *run, v$T x, vbool mask, bool contended) {
    if (RF_UNLIKELY(contended)) return rf_add_each_v$T_vi32(run, rf_ramp_vi32(0, 1), x, mask);
    rf_store_run_v$T(run, rf_add_v$T(rf_load_run_v$T(run, mask), x), mask);
}

// for T in i32 i64 f32 f64
RF_ACCESS void rf_add_sum_v$T($T *place, v$T x, vbool mask, bool contended) {
    rf_add_one_$T(place, rf_sum_v$T(rf_keep_v$T(mask, x)), contended);
}

// for T in i32 i64 f32 f64; I in i32 i64
// Lanes outside the mask add zero to the first element, which is faster than skipping them.
RF_ACCESS void rf_add_scattered_v$T_v$I($T *array, v$I index, v$T x, vbool mask, bool contended) {
    if (RF_UNLIKELY(contended)) return rf_add_each_v$T_v$I(array, index, x, mask);
    index = rf_keep_v$I(mask, index), x = rf_keep_v$T(mask, x);
    RF_THROUGH_MEMORY(index);
    RF_THROUGH_MEMORY(x);
    _Pragma("GCC unroll 16") RF_EACH_LANE array[RF_LANE($I, index, lane)] += RF_LANE($T, x, lane);
}

// for T in i32 i64 f32 f64; I in i32 i64; N:S:F in run:1:run same:0:sum
RF_ACCESS void rf_add_if_$N_v$T_v$I($T *array, v$I index, v$T x, vbool mask, bool contended) {
    if (RF_LIKELY(rf_has_stride_v$I(index, $S, mask)))
        return rf_add_$F_v$T(array + rf_lane_v$I(index, 0), x, mask, contended);
    rf_add_scattered_v$T_v$I(array, index, x, mask, contended);
}

// for T in i32 i64 f32 f64
// Adds runs `start` to `end` of each copy to the array, and leaves the copies zero. Where nothing
// was added nothing is written, so most pages of a sparsely used copy are never allocated.
RF_OUTLINE void rf_merge_$T(void *array, char *copies, i64 bytes_apart, i64 count, i64 start,
                            i64 end) {
    const v$T zero = rf_splat_v$T(0);
    for (i64 at = start * RF_LANES; at < end * RF_LANES; at += RF_LANES) {
        v$T sum = zero;
        for (i64 k = 0; k < count; k++) {
            $T *run = ($T *)(copies + k * bytes_apart) + at;
            v$T added = rf_load_v$T(run);
            if (!rf_any(rf_ne_v$T(added, zero))) continue;
            sum = rf_add_v$T(sum, added);
            rf_store_v$T(run, zero);
        }
        vbool changed = rf_ne_v$T(sum, zero);
        if (rf_any(changed)) rf_add_run_v$T(($T *)array + at, sum, changed, 0);
    }
}
