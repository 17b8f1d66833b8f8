// Four consecutive floats for each lane, which move whole and are transposed in registers.

// Within each group of four lanes, lane `j` of vector `k` becomes lane `k` of vector `j`.
RF_INLINE rf_fours rf_transpose_fours(rf_fours x) {
#define RF_WEAVE(lane) (lane & ~3) + (lane & 2) / 2 + (lane & 1) * RF_LANES
#define RF_JOIN(lane) (lane & ~3) + (lane & 1) + (lane & 2) / 2 * RF_LANES
    vf32 a = RF_SHUFFLE(x.at[0], x.at[1], RF_WHOLE(RF_WEAVE));
    vf32 b = RF_SHUFFLE(x.at[2], x.at[3], RF_WHOLE(RF_WEAVE));
    vf32 c = RF_SHUFFLE(x.at[0], x.at[1], RF_WHOLE(2 + RF_WEAVE));
    vf32 d = RF_SHUFFLE(x.at[2], x.at[3], RF_WHOLE(2 + RF_WEAVE));
    return (rf_fours){{
        RF_SHUFFLE(a, b, RF_WHOLE(RF_JOIN)), RF_SHUFFLE(a, b, RF_WHOLE(2 + RF_JOIN)),
        RF_SHUFFLE(c, d, RF_WHOLE(RF_JOIN)), RF_SHUFFLE(c, d, RF_WHOLE(2 + RF_JOIN)),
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

RF_INLINE void rf_add_sums_of_fours(f32 *place, rf_fours x, vbool mask, bool contended) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) x.at[k] = rf_keep_vf32(mask, x.at[k]);
    x = rf_transpose_fours(x);
    vf32 sums = rf_sum_fours_vf32((x.at[0] + x.at[1]) + (x.at[2] + x.at[3]));
    if (RF_UNLIKELY(contended)) {
        for (int k = 0; k < 4; k++) rf_add_atomically_f32(place + k, sums[k]);
        return;
    }
    typedef f32 four __attribute__((vector_size(16), aligned(4), may_alias));
    *(four *)place += (four){sums[0], sums[1], sums[2], sums[3]};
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
