// The commonest float64 functions, from their Taylor series over a reduced range. They work on half
// a vector at a time, and keep the rules of `maths.h`.

RF_INLINE hf64 rf_splat_hf64(f64 x) { return (hf64){RF_LOWER(RF_X)}; }

RF_INLINE hf64 rf_select_hf64(hi64 mask, hf64 a, hf64 b) {
    return (hf64)((mask & (hi64)a) | (~mask & (hi64)b));
}

RF_INLINE hf64 rf_scale_add_hf64(hf64 x, f64 factor, hf64 addend) {
    return rf_fma_hf64(x, rf_splat_hf64(factor), addend);
}

// As `rf_nearest`.
RF_INLINE hf64 rf_nearest_hf64(hf64 x, f64 factor, hu64 *integer) {
    hf64 shift = rf_splat_hf64(0x1.8p52), sum = rf_scale_add_hf64(x, factor, shift);
    *integer = (hu64)sum - (hu64)shift;
    return sum - shift;
}

// `1 / first! + x / (first + step)! + x^2 / (first + 2 step)!`... up to `last!`.
RF_INLINE hf64 rf_factorial_series(hf64 x, int first, int step, int last) {
    static const f64 factorial[] = {
        1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880, 3628800, 39916800, 479001600, 6227020800,
        87178291200, 1307674368000, 20922789888000, 355687428096000};
    hf64 sum = rf_splat_hf64(1 / factorial[last]);
    _Pragma("GCC unroll 16") for (int k = last - step; k >= first; k -= step)
        sum = rf_fma_hf64(sum, x, rf_splat_hf64(1 / factorial[k]));
    return sum;
}

RF_INLINE hf64 rf_power_of_two_hf64(hu64 n) { return (hf64)((n + 1023) << 52); }

// The `q` and `n` for which `exp(x) = (1 + q) * 2^n`.
RF_INLINE hf64 rf_split_exp_hf64(hf64 x, hu64 *n) {
    hf64 whole = rf_nearest_hf64(x, 1.4426950408889634, n);
    hf64 r = rf_scale_add_hf64(whole, -0x1.62e42feep-1, x);
    r = rf_scale_add_hf64(whole, -0x1.a39ef35793c76p-33, r);
    return rf_fma_hf64(r * r, rf_factorial_series(r, 2, 1, 13), r);
}

RF_INLINE hf64 rf_exp_hf64(hf64 x) {
    hi64 nonzero = ~(x < -746.0);
    hu64 n;
    x = rf_select_hf64(x > 710.0, rf_splat_hf64(710), (hf64)(nonzero & (hi64)x));
    hf64 q = rf_split_exp_hf64(x, &n);
    hu64 half = ((n + 2048) >> 1) - 1024;
    return (hf64)(nonzero & (hi64)((1 + q) * rf_power_of_two_hf64(half) *
                                   rf_power_of_two_hf64(n - half)));
}

RF_INLINE hf64 rf_tanh_hf64(hf64 x) {
    hu64 sign = (hu64)x & 1ull << 63, n;
    hf64 a = (hf64)((hu64)x ^ sign);
    hf64 q = rf_split_exp_hf64(2 * rf_select_hf64(a > 20.0, rf_splat_hf64(20), a), &n);
    hf64 power = rf_power_of_two_hf64(n), rise = rf_fma_hf64(q, power, power - 1);
    return (hf64)((hu64)(rise / (rise + 2)) | sign);
}

// With `s = f / (2 + f)`, `log(1 + f) = 2 (s + s^3 / 3 + s^5 / 5...)`, and `2 s = f - s f`.
RF_INLINE hf64 rf_log_hf64(hf64 x) {
    const u64 root_half = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000;
    hi64 subnormal = x < 0x1p-1022;
    hu64 bits = (hu64)rf_select_hf64(subnormal, x * 0x1p54, x) + (one - root_half);
    hf64 exponent = (hf64)(((bits >> 52) + (hu64)(~subnormal & 54)) | (hu64)rf_splat_hf64(0x1p52));
    exponent -= 0x1p52 + 1023 + 54;
    hf64 f = (hf64)((bits & ~0ull >> 12) + root_half) - 1, s = f / (2 + f), series = {0};
    _Pragma("GCC unroll 16") for (int k = 21; k > 1; k -= 2)
        series = rf_fma_hf64(series, s * s, rf_splat_hf64(2.0 / k));
    hf64 small = rf_scale_add_hf64(exponent, 0x1.a39ef35793c76p-33, s * (s * s * series - f));
    hf64 y = rf_scale_add_hf64(exponent, 0x1.62e42feep-1, f + small);
    hf64 edge = rf_select_hf64(x == 0.0, rf_splat_hf64(-RF_INFINITY), (hf64)((hi64)x | (x < 0.0)));
    return rf_select_hf64((x > 0.0) & (x < (f64)RF_INFINITY), y, edge);
}

// for O in exp tanh log
RF_OUTLINE vf64 rf_$O_vf64(vf64 x) { return (vf64){rf_$O_hf64(x.lower), rf_$O_hf64(x.upper)}; }

// As `rf_turned_sine`.
RF_INLINE hf64 rf_turned_sine_hf64(hf64 x, u64 quarters) {
    hu64 n;
    hf64 whole = rf_nearest_hf64(x, 0.6366197723675814, &n);
    hf64 r = rf_scale_add_hf64(whole, -0x1.921fb54442d18p0, x);
    r = rf_scale_add_hf64(whole, -0x1.1a62633145c07p-54, r);
    r = rf_scale_add_hf64(whole, 0x1.f1976b7ed8fbcp-110, r);
    hf64 z = -r * r, sine = rf_fma_hf64(r * z, rf_factorial_series(z, 3, 2, 17), r);
    hf64 cosine = rf_fma_hf64(z, rf_factorial_series(z, 2, 2, 16), rf_splat_hf64(1));
    n += quarters;
    hf64 value = rf_select_hf64((n & 1) == 0, rf_select_hf64(x == 0.0, x, sine), cosine);
    return (hf64)((hu64)value ^ (n & 2) << 62);
}

// for O:Q in sin:0 cos:1
RF_OUTLINE vf64 rf_$O_vf64(vf64 x) {
    vf64 y = {rf_turned_sine_hf64(x.lower, $Q), rf_turned_sine_hf64(x.upper, $Q)};
    vbool far = rf_lt_vf64(rf_splat_vf64(RF_HAS_FMA ? 1e9 : 0.78), rf_abs_vf64(x));
    return RF_UNLIKELY(rf_any(far)) ? rf_select_vf64(far, rf_libm_$O_vf64(x), y) : y;
}

RF_INLINE vf64 rf_sigmoid_vf64(vf64 x) {
    vf64 one = rf_splat_vf64(1);
    return rf_div_vf64(one, rf_add_vf64(one, rf_exp_vf64(rf_neg_vf64(x))));
}

// for O in exp tanh log sin cos sigmoid
RF_INLINE f64 rf_$O_f64(f64 x) { return rf_$O_vf64(rf_splat_vf64(x)).lower[0]; }
