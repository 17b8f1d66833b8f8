// The commonest float32 functions, as minimax polynomials over a reduced range.
// A lane's result never depends on its neighbours, and a scalar goes through the vector's code,
// because a derivative has to replay exactly the values that its kernel saw.

// for N in 3 5 7 8
// `c[0] + c[1] x + c[2] x^2`...
RF_INLINE vf32 rf_polynomial$N(vf32 x, const f32 *c) {
    vf32 sum = rf_splat_vf32(c[$N - 1]);
    _Pragma("GCC unroll 8") for (int k = $N - 2; k >= 0; k--)
        sum = rf_fma_vf32(sum, x, rf_splat_vf32(c[k]));
    return sum;
}

// `x * factor + addend`.
RF_INLINE vf32 rf_scale_add(vf32 x, f32 factor, vf32 addend) {
    return rf_fma_vf32(x, rf_splat_vf32(factor), addend);
}

// NaN stays NaN.
RF_INLINE vf32 rf_at_most(vf32 x, f32 limit) { return rf_lesser_vf32(rf_splat_vf32(limit), x); }

// Rounds `x * factor` by adding a number so large that no fraction survives. The sum's low bits
// then hold the integer.
RF_INLINE vf32 rf_nearest(vf32 x, f32 factor, vi32 *integer) {
    vf32 shift = rf_splat_vf32(0x1.8p23f), sum = rf_scale_add(x, factor, shift);
    *integer = (vi32)sum - (vi32)shift;
    return sum - shift;
}

RF_INLINE vf32 rf_power_of_two(vi32 n) { return (vf32)((vu32)(n + 127) << 23); }

// `x * 2^n`, in two steps so that it can reach the subnormals and overflow.
RF_INLINE vf32 rf_scale_by_power(vf32 x, vi32 n) {
    return x * rf_power_of_two(n >> 1) * rf_power_of_two(n - (n >> 1));
}

// For |r| <= log(2) / 2.
RF_INLINE vf32 rf_expm1_near_zero(vf32 r) {
    static const f32 c[] = {4.9999997e-1f, 1.6666546e-1f, 4.1667435e-2f,
                            8.366265e-3f,  1.3870675e-3f};
    return rf_fma_vf32(r * r, rf_polynomial5(r, c), r);
}

// The `q` and `n` for which `exp(x) = (1 + q) * 2^n`.
RF_INLINE vf32 rf_split_exp(vf32 x, vi32 *n) {
    vf32 whole = rf_nearest(x, 1.44269504f, n), r = rf_scale_add(whole, -0x1.62e4p-1f, x);
    return rf_expm1_near_zero(rf_scale_add(whole, -1.4286068e-6f, r));
}

// Lanes that underflow are set aside, because computing their zeros is slow on some processors.
RF_MATHS vf32 rf_exp_vf32(vf32 x) {
    vbool nonzero = ~(x < -104.0f);
    vi32 n;
    vf32 q = rf_split_exp(rf_keep_vf32(nonzero, rf_at_most(x, 89)), &n);
    return rf_keep_vf32(nonzero, rf_scale_by_power(1 + q, n));
}

RF_MATHS vf32 rf_exp2_vf32(vf32 x) {
    vi32 n;
    x = -rf_at_most(-rf_at_most(x, 129), 152);
    vf32 fraction = x - rf_nearest(x, 1, &n);
    return rf_scale_by_power(1 + rf_expm1_near_zero(fraction * 0.69314718f), n);
}

// For |x| < 88.
RF_INLINE vf32 rf_expm1_in_range(vf32 x) {
    vi32 n;
    vf32 q = rf_split_exp(x, &n), power = rf_power_of_two(n);
    return rf_fma_vf32(q, power, power - 1);
}

RF_MATHS vf32 rf_expm1_vf32(vf32 x) {
    vf32 moderate = rf_copysign_vf32(rf_expm1_in_range(-rf_at_most(-x, 20)), x);
    vbool huge = x > 80.0f;
    return RF_UNLIKELY(rf_any(huge)) ? rf_select_vf32(huge, rf_exp_vf32(x), moderate) : moderate;
}

RF_MATHS vf32 rf_tanh_vf32(vf32 x) {
    vf32 rise = rf_expm1_in_range(2 * rf_at_most(rf_abs_vf32(x), 10));
    return rf_copysign_vf32(rise / (rise + 2), x);
}

// Below -88.4, where the result is subnormal, it is zero.
RF_MATHS vf32 rf_sigmoid_vf32(vf32 x) {
    vi32 n;
    vf32 q = rf_split_exp(rf_at_most(-rf_at_most(x, 20), 89), &n);
    return 1 / rf_fma_vf32(1 + q, rf_power_of_two(n), rf_splat_vf32(1));
}

// The `m` near 1 and the `exponent` for which `x = m * 2^exponent`, for a positive, finite `x`.
RF_INLINE vf32 rf_split_float(vf32 x, vf32 *exponent) {
    vbool subnormal = x < 0x1p-126f;
    vi32 bits = (vi32)rf_select_vf32(subnormal, x * 0x1p23f, x);
    vi32 n = (bits - 0x3f3504f3 /* sqrt(1/2) */) >> 23;
    *exponent = rf_cast_vi32_vf32(n - (subnormal & 23));
    return (vf32)(bits - n * (1 << 23));
}

RF_INLINE vf32 rf_log_near_one(vf32 m) {
    static const f32 c[] = {3.333333e-1f,  -2.5000823e-1f, 2.000125e-1f,  -1.6623317e-1f,
                            1.4201263e-1f, -1.3160148e-1f, 1.2764892e-1f, -7.638549e-2f};
    vf32 f = m - 1;
    return rf_fma_vf32(f * f, rf_fma_vf32(f, rf_polynomial8(f, c), rf_splat_vf32(-0.5f)), f);
}

// `logarithm` where `x` is positive and finite, and what C gives elsewhere.
RF_INLINE vf32 rf_log_edges(vf32 x, vf32 logarithm) {
    vf32 nan_if_negative = (vf32)((vi32)x | (x < 0.0f));
    vf32 edge = rf_select_vf32(x == 0.0f, rf_splat_vf32(-RF_INFINITY), nan_if_negative);
    return rf_select_vf32((x > 0.0f) & (x < RF_INFINITY), logarithm, edge);
}

// In the base where e and 2 have these logarithms. That of 2 is split into a part whose multiples
// are exact, and the rest.
RF_INLINE vf32 rf_logarithm(vf32 x, f32 of_e, f32 of_two, f32 rest) {
    vf32 exponent, near = rf_log_near_one(rf_split_float(x, &exponent)) * of_e;
    return rf_log_edges(x, rf_scale_add(exponent, of_two, rf_scale_add(exponent, rest, near)));
}

RF_MATHS vf32 rf_log_vf32(vf32 x) { return rf_logarithm(x, 1, 0x1.62e4p-1f, 1.4286068e-6f); }

RF_MATHS vf32 rf_log2_vf32(vf32 x) { return rf_logarithm(x, 1.44269504f, 1, 0); }

RF_MATHS vf32 rf_log10_vf32(vf32 x) {
    return rf_logarithm(x, 0.43429448f, 0x1.344p-2f, 4.605039e-6f);
}

// Adds back what rounding `1 + x` lost.
RF_MATHS vf32 rf_log1p_vf32(vf32 x) {
    vf32 sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return rf_copysign_vf32(rf_log_vf32(sum) + rf_keep_vf32(lost == lost, lost), x);
}

// The exponent multiplies the logarithm's error, so that product is formed in float64.
RF_OUTLINE vf32 rf_pow_vf32(vf32 x, vf32 y) {
    vf32 magnitude = rf_abs_vf32(x), exponent;
    vf64 m = rf_cast_vf32_vf64(rf_split_float(magnitude, &exponent)), one = rf_splat_vf64(1);
    vf64 s = rf_div_vf64(rf_sub_vf64(m, one), rf_add_vf64(m, one)), square = rf_mul_vf64(s, s);
    vf64 series = rf_splat_vf64(0);  // log(m) = 2 (s + s^3 / 3 + s^5 / 5...)
    _Pragma("GCC unroll 8") for (int k = 13; k > 0; k -= 2)
        series = rf_fma_vf64(series, square, rf_splat_vf64(2 * 1.4426950408889634 / k));
    vf64 logarithm = rf_fma_vf64(series, s, rf_cast_vf32_vf64(rf_log_edges(magnitude, exponent)));
    vf64 product = rf_mul_vf64(logarithm, rf_cast_vf32_vf64(y));
    vi32 n;
    vf32 rough = rf_cast_vf64_vf32(product), whole = rf_nearest(rough, 1, &n);
    vf32 fraction = rf_cast_vf64_vf32(rf_sub_vf64(product, rf_cast_vf32_vf64(whole)));
    vf32 power = rf_scale_by_power(1 + rf_expm1_near_zero(fraction * 0.69314718f), n);
    power = rf_keep_vf32(~(rough < -152.0f), power);
    power = rf_select_vf32(rough > 129.0f, rf_splat_vf32(RF_INFINITY), power);
    vbool unit = (y == 0.0f) | (x == 1.0f) | ((x == -1.0f) & (y == y));
    power = rf_select_vf32(unit, rf_splat_vf32(1), power);
    vbool integral = rf_trunc_vf32(y) == y, odd = integral & (rf_trunc_vf32(y * 0.5f) != y * 0.5f);
    power = rf_select_vf32(odd, rf_copysign_vf32(power, x), power);
    vbool undefined = ~integral & (x < 0.0f) & (x > -RF_INFINITY);
    return rf_select_vf32(undefined, rf_splat_vf32(RF_NAN), power);
}

// `sin(x + quarters * pi / 2)`, for an `x` that is not `rf_many_turns`.
RF_INLINE vf32 rf_turned_sine(vf32 x, i32 quarters) {
    static const f32 odd[] = {-1.6666654e-1f, 8.332095e-3f, -1.950554e-4f};
    static const f32 even[] = {4.166664e-2f, -1.388713e-3f, 2.441208e-5f};
    vi32 n;
    vf32 whole = rf_nearest(x, 0.63661977f, &n), r = rf_scale_add(whole, -0x1.921fb6p0f, x);
    r = rf_scale_add(whole, 0x1.ee59dap-50f, rf_scale_add(whole, 0x1.777a5cp-25f, r));
    vf32 z = r * r, sine = rf_fma_vf32(r * z, rf_polynomial3(z, odd), r);
    vf32 bend = rf_fma_vf32(z, rf_polynomial3(z, even), rf_splat_vf32(-0.5f));
    n += quarters;
    vf32 value = rf_select_vf32((n & 1) == 0, sine, rf_fma_vf32(z, bend, rf_splat_vf32(1)));
    return (vf32)((vu32)value ^ (vu32)(n & 2) << 30);
}

// Taking off multiples of pi / 2 is only accurate so far, and only with fused products.
#define rf_many_turns(x) (rf_abs_vf32(x) > (RF_HAS_FMA ? 2e4f : 0.78f))

#define rf_reduced_sin(x) rf_select_vf32(x == 0.0f, x, rf_turned_sine(x, 0))

#define rf_reduced_cos(x) rf_turned_sine(x, 1)

#define rf_reduced_tan(x) (rf_reduced_sin(x) / rf_reduced_cos(x))

// for O in sin cos tan
RF_MATHS vf32 rf_$O_vf32(vf32 x) {
    vf32 y = rf_reduced_$O(x);
    vbool far = rf_many_turns(x);
    return RF_UNLIKELY(rf_any(far)) ? rf_select_vf32(far, rf_libm_$O_vf32(x), y) : y;
}

// For 0 <= t <= 1.
RF_INLINE vf32 rf_atan_near_zero(vf32 t) {
    static const f32 c[] = {-3.3333153e-1f, 1.9993769e-1f, -1.4211024e-1f, 1.0665893e-1f,
                            -7.5519934e-2f, 4.3209426e-2f, -1.636652e-2f,  2.9203598e-3f};
    return rf_fma_vf32(t * t * t, rf_polynomial8(t * t, c), t);
}

RF_MATHS vf32 rf_atan2_vf32(vf32 y, vf32 x) {
    vf32 rise = rf_abs_vf32(y), run = rf_abs_vf32(x);
    vbool steep = rise > run;
    vf32 slope = rf_select_vf32(steep, run, rise) / rf_select_vf32(steep, rise, run);
    slope = rf_select_vf32(rise == run, rf_keep_vf32(run > 0.0f, rf_splat_vf32(1)), slope);
    vf32 angle = rf_atan_near_zero(slope);
    angle = rf_select_vf32(steep, 1.57079633f - angle, angle);
    return rf_copysign_vf32(rf_select_vf32((vi32)x < 0, 3.14159265f - angle, angle), y);
}

RF_INLINE vf32 rf_atan_vf32(vf32 x) { return rf_atan2_vf32(x, rf_splat_vf32(1)); }

RF_MATHS vf32 rf_hypot_vf32(vf32 x, vf32 y) {
    vf64 a = rf_cast_vf32_vf64(x), b = rf_cast_vf32_vf64(y);
    vf32 length = rf_cast_vf64_vf32(rf_sqrt_vf64(rf_fma_vf64(a, a, rf_mul_vf64(b, b))));
    vbool infinite = (rf_abs_vf32(x) == RF_INFINITY) | (rf_abs_vf32(y) == RF_INFINITY);
    return rf_select_vf32(infinite, rf_splat_vf32(RF_INFINITY), length);
}

// Beyond 1 the polynomial gives the logarithm of `1 - erf(x)`.
RF_MATHS vf32 rf_erf_vf32(vf32 x) {
    static const f32 near[] = {1.2837917e-1f, -3.7612626e-1f, 1.1283579e-1f, -2.6853347e-2f,
                               5.187162e-3f,  -7.997853e-4f,  7.806903e-5f};
    static const f32 far[] = {-1.8496056f,   -2.638963f,     -8.431687e-1f, -4.1279294e-2f,
                              9.4845295e-3f, -1.5061275e-3f, 9.6969874e-5f};
    vf32 a = rf_at_most(rf_abs_vf32(x), 4);
    vi32 n;
    vf32 q = rf_split_exp(rf_polynomial7(a - 1, far), &n);
    vf32 large = 1 - (1 + q) * rf_power_of_two(n);
    vf32 small = rf_fma_vf32(a, rf_polynomial7(a * a, near), a);
    return rf_copysign_vf32(rf_select_vf32(a > 1.0f, large, small), x);
}

// A fused product leaves the exact remainder, as long as the quotient is an exact integer. Rounding
// can make that one too large.
RF_MATHS vf32 rf_fmod_vf32(vf32 x, vf32 y) {
    vf32 a = rf_abs_vf32(x), b = rf_abs_vf32(y), quotient = rf_trunc_vf32(a / b);
    vf32 left = rf_fma_vf32(-quotient, b, a);
    left = rf_copysign_vf32(left + rf_keep_vf32(left < 0.0f, b), x);
    vbool hard = ((quotient >= (RF_HAS_FMA ? 0x1p23f : 2.0f)) & (b > 0.0f)) | (b == RF_INFINITY);
    return RF_UNLIKELY(rf_any(hard)) ? rf_select_vf32(hard, rf_libm_fmod_vf32(x, y), left) : left;
}

// for O in exp exp2 expm1 tanh sigmoid log log2 log10 log1p sin cos tan atan erf
RF_INLINE f32 rf_$O_f32(f32 x) { return rf_$O_vf32(rf_splat_vf32(x))[0]; }

// for O in pow atan2 hypot fmod
RF_INLINE f32 rf_$O_f32(f32 x, f32 y) { return rf_$O_vf32(rf_splat_vf32(x), rf_splat_vf32(y))[0]; }
