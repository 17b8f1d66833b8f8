// The C library's functions, lane by lane, for all that the other headers do not write out.

// for T:F in f32:f f64:; O in UNARY
RF_OUTLINE v$T rf_libm_$O_v$T(v$T x) {
    extern $T $O$F($T);
    RF_EACH_LANE RF_LANE($T, x, lane) = $O$F(RF_LANE($T, x, lane));
    return x;
}

// for T:F in f32:f f64:; O in BINARY
RF_OUTLINE v$T rf_libm_$O_v$T(v$T x, v$T y) {
    extern $T $O$F($T, $T);
    RF_EACH_LANE RF_LANE($T, x, lane) = $O$F(RF_LANE($T, x, lane), RF_LANE($T, y, lane));
    return x;
}

// for T in f32 f64; O in UNARY BINARY
#define rf_$O_v$T(...) rf_libm_$O_v$T(__VA_ARGS__)

// for T:F in f32:f f64:; O in UNARY
RF_INLINE $T rf_$O_$T($T x) {
    extern $T $O$F($T);
    return $O$F(x);
}

// for T:F in f32:f f64:; O in BINARY
RF_INLINE $T rf_$O_$T($T x, $T y) {
    extern $T $O$F($T, $T);
    return $O$F(x, y);
}
