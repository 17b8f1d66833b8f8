// Row reductions: `_lanes` combines two vectors, and `_across` the lanes of one. `$T` is `real`.

#define sum_lanes rf_add_v$T
#define sum_across rf_sum_v$T

// A NaN wins, as in PyTorch.
RF_INLINE v$T max_lanes(v$T a, v$T b) {
    return rf_select_v$T(rf_lt_v$T(b, a) | rf_ne_v$T(a, a), a, b);
}

RF_INLINE real max_across(v$T x) {
    real most = -RF_INFINITY;
    RF_EACH_LANE {
        real next = RF_LANE(real, x, lane);
        most = most > next || most != most ? most : next;
    }
    return most;
}
