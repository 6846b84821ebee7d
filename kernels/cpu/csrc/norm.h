// RMSNorm of one row, and its two halves.
#pragma once

#include <math.h>

#include "simd.h"

INLINE float sum_squares(const float *in, int size) {
    vec squares = vec_splat(0);
    for (int i = 0; i < size; i += LANES) {
        vec x = vec_load_first(in + i, size - i, 0);
        squares = vec_fma(x, x, squares);
    }
    return vec_total(squares);
}

// out = in * scale * weight. Here and below, `weight` may be NULL and `out` may be `in`.
static inline void multiply_row(const float *in, const float *weight, int size, float scale,
                                float *out) {
    for (int i = 0; i < size; i += LANES) {
        vec x = vec_load_first(in + i, size - i, 0) * scale;
        if (weight) x *= vec_load_first(weight + i, size - i, 0);
        vec_store_first(out + i, x, size - i);
    }
}

static inline void rms_norm(const float *in, const float *weight, int size, float eps, float *out) {
    multiply_row(in, weight, size, 1 / sqrtf(sum_squares(in, size) / size + eps), out);
}
