// Four consecutive floats for each lane, which move whole and are transposed in registers.

// From each group of four lanes, this picks a0 b0 a1 b1.
#define rf_weave(lane) (lane & ~3) + (lane & 2) / 2 + (lane & 1) * RF_LANES

// And this picks a0 a1 b0 b1.
#define rf_join(lane) (lane & ~3) + (lane & 1) + (lane & 2) / 2 * RF_LANES

// Within each group of four lanes, lane `j` of vector `k` becomes lane `k` of vector `j`.
RF_INLINE rf_fours rf_transpose_fours(rf_fours x) {
    vf32 a = RF_SHUFFLE(x.at[0], x.at[1], RF_WHOLE(rf_weave));
    vf32 b = RF_SHUFFLE(x.at[2], x.at[3], RF_WHOLE(rf_weave));
    vf32 c = RF_SHUFFLE(x.at[0], x.at[1], RF_WHOLE(2 + rf_weave));
    vf32 d = RF_SHUFFLE(x.at[2], x.at[3], RF_WHOLE(2 + rf_weave));
    return (rf_fours){{
        RF_SHUFFLE(a, b, RF_WHOLE(rf_join)), RF_SHUFFLE(a, b, RF_WHOLE(2 + rf_join)),
        RF_SHUFFLE(c, d, RF_WHOLE(rf_join)), RF_SHUFFLE(c, d, RF_WHOLE(2 + rf_join)),
    }};
}

// The processor foresees little when a gang walks along many rows at once, so this fetches the
// same place in the next gang's rows.
RF_INLINE void rf_prefetch_rows(const f32 *array, vi32 index) {
    const char *ahead = (const char *)array + (i64)(index[1] - index[0]) * (4 * RF_LANES);
    RF_THROUGH_MEMORY(index);
#pragma GCC unroll 16
    RF_EACH_LANE __builtin_prefetch(ahead + 4ll * RF_LANE(i32, index, lane), 0, 2);
}

// Lanes outside the mask fetch the array's first four, which exist if any lane's do.
RF_ACCESS rf_fours rf_gather_fours(const f32 *array, vi32 index, vbool mask) {
    rf_prefetch_rows(array, index);
    vu32 at = (vu32)(index & mask);
    RF_THROUGH_MEMORY(at);
    rf_fours rows;
#pragma GCC unroll 16
    RF_EACH_LANE __builtin_memcpy(RF_FOUR(rows, lane), array + RF_LANE(u32, at, lane), 16);
    return rf_transpose_fours(rows);
}

RF_ACCESS void rf_scatter_fours(f32 *array, vi32 index, vbool mask, rf_fours columns) {
    rf_prefetch_rows(array, index);
    rf_fours rows = rf_transpose_fours(columns);
    RF_EACH_SET_LANE(rf_bits(mask))
        __builtin_memcpy(array + RF_LANE(i32, index, lane), RF_FOUR(rows, lane), 16);
}

// Within each group of four lanes, lane `k` gets the group's sum of vector `k`.
RF_INLINE vf32 rf_fold_fours(rf_fours x, vbool mask) {
#define RF_FOLD(a, b, f) RF_SHUFFLE(a, b, RF_WHOLE(f)) + RF_SHUFFLE(a, b, RF_WHOLE(2 + f))
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) x.at[k] = rf_keep_vf32(mask, x.at[k]);
    vf32 a = RF_FOLD(x.at[0], x.at[1], rf_weave), b = RF_FOLD(x.at[2], x.at[3], rf_weave);
    return RF_FOLD(a, b, rf_join);
}

// The same for `factor` times each of four vectors, which `rows` holds transposed.
RF_INLINE vf32 rf_fold_products(rf_fours rows, vf32 factor, vbool mask) {
#define RF_GROUP(lane) (lane & ~3)
#define RF_FROM(x, k) RF_SHUFFLE(x, x, RF_WHOLE(k + RF_GROUP))
#define RF_ROW(k) rf_keep_vf32(RF_FROM(mask, k), rows.at[k])
    factor = rf_keep_vf32(mask, factor);
    vf32 sums = rf_fma_vf32(RF_FROM(factor, 1), RF_ROW(1), RF_FROM(factor, 0) * RF_ROW(0));
    sums = rf_fma_vf32(RF_FROM(factor, 2), RF_ROW(2), sums);
    return rf_fma_vf32(RF_FROM(factor, 3), RF_ROW(3), sums);
}

RF_INLINE void rf_add_sums_of_4(f32 *place, vf32 folded, bool contended) {
    vf32 sums = rf_sum_fours_vf32(folded);
    if (RF_UNLIKELY(contended)) {
        for (int k = 0; k < 4; k++) rf_add_atomically_f32(place + k, sums[k]);
        return;
    }
    typedef f32 four __attribute__((vector_size(16), aligned(4), may_alias));
    *(four *)place += (four){sums[0], sums[1], sums[2], sums[3]};
}

// For gangs of eight.
RF_INLINE void rf_add_sums_of_8(f32 *place, vf32 a, vf32 b, bool contended) {
    vf32 sums = RF_SHUFFLE(a, b, 0, 1, 2, 3, 12, 13, 14, 15);
    sums += RF_SHUFFLE(a, b, 4, 5, 6, 7, 8, 9, 10, 11);
    if (RF_UNLIKELY(contended)) {
        for (int k = 0; k < 8; k++) rf_add_atomically_f32(place + k, sums[k]);
        return;
    }
    typedef f32 eight __attribute__((vector_size(32), aligned(4), may_alias));
    *(eight *)place += sums;
}

// for I in i32 i64; N in 2 4
// Lanes outside the mask add zeros to the array's first elements, which exist if any lane's do.
RF_ACCESS void rf_add_rows_of_$N_vf32_v$I(f32 *array, v$I index, rf_fours x, vbool mask,
                                          bool contended) {
    if (RF_UNLIKELY(contended)) {
#pragma GCC unroll 4
        for (int k = 0; k < $N; k++) rf_add_each_vf32_v$I(array + k, index, x.at[k], mask);
        return;
    }
#pragma GCC unroll 4
    for (int k = 0; k < $N; k++) x.at[k] = rf_keep_vf32(mask, x.at[k]);
    rf_fours rows = rf_transpose_fours(x);
    index = rf_keep_v$I(mask, index);
    RF_THROUGH_MEMORY(index);
    RF_THROUGH_MEMORY(rows);
    typedef f32 row __attribute__((vector_size(4 * $N), aligned(4), may_alias));
#pragma GCC unroll 16
    RF_EACH_LANE *(row *)(array + RF_LANE($I, index, lane)) += *(row *)RF_FOUR(rows, lane);
}
