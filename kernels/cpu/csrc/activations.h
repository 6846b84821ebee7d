// Activation functions of vectors. Each takes exp(-|x|), which cannot overflow.
#pragma once

#include "simd.h"

// x * sigmoid(gate)
INLINE vec vec_gated(vec x, vec gate) {
    vec small = vec_exp2(-vec_abs(gate) * LOG2_E);
    return vec_select(gate < 0, x * small, x) / (small + 1);
}

INLINE vec vec_sigmoid(vec x) { return vec_gated(vec_splat(1), x); }

INLINE vec vec_silu(vec x) { return vec_gated(x, x); }

// The tanh form: (1 + tanh(u)) / 2 is sigmoid(2u).
INLINE vec vec_gelu(vec x) {
    return vec_gated(x, x * vec_fma(x * x, vec_splat(0.0713548163f), vec_splat(1.59576912f)));
}

// Near 0 the quotient would cancel, so there it is the start of the series.
INLINE vec vec_tanh(vec x) {
    vec size = vec_abs(x), small = vec_exp2(size * (-2 * LOG2_E)), square = x * x;
    vec series = vec_fma(square, vec_splat(62.0f / 2835), vec_splat(-17.0f / 315));
    series = vec_fma(vec_fma(series, square, vec_splat(2.0f / 15)), square, vec_splat(-1.0f / 3));
    vec quotient = (1 - small) / (1 + small);
    vec far = vec_select(x < 0, -quotient, quotient);
    return vec_select(size >= 0.3f, far, vec_fma(series * square, x, x));
}
