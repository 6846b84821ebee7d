// Float32 vectors of the host's width, and the few operations that the kernels need on them.
//
// The build turns contraction off, so a multiply and an add are fused where `vec_fma` is written
// and nowhere else. Every copy of a loop that the compiler makes therefore rounds alike.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// -DLANES=N selects portable code with another processor's tile shapes, which lets tests run them.
#if defined(LANES)
#elif defined(__AVX512F__) && defined(__AVX512BW__)
#define USE_AVX512
#define VECTORS_NAME "AVX-512"
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define USE_AVX2
#define VECTORS_NAME "AVX2"
#define LANES 8
#elif defined(__aarch64__)
#define USE_NEON
#define VECTORS_NAME "NEON"
#define LANES 4
#else
#define LANES 4
#endif
#ifndef VECTORS_NAME
#define VECTORS_NAME "portable"
#endif

#if defined(USE_AVX512) || defined(USE_AVX2)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

#if defined(__x86_64__) && !defined(__SSE4A__)  // only AMD's have SSE4a
#define INTEL 1
#else
#define INTEL 0
#endif

// A tile of sums stays in registers: 12 of AVX2's 16, or 24 of the 32 of AVX-512 and NEON.
#define TILE_ROWS 6
#if LANES == 16 || defined(USE_NEON)
#define TILE_VECS 4
#else
#define TILE_VECS 2
#endif
#define TILE_COLS (TILE_VECS * LANES)

#define CACHE_LINE 64
#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline  // at -O0, every inlined copy would have its own room on the stack
#endif
// Given a count, clang unrolls before it has inlined the bounds, and then keeps sums in memory.
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define ROUND_DOWN(a, b) ((a) / (b) * (b))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE vec vec_load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vec_store(float *to, vec v) { memcpy(to, &v, sizeof v); }

INLINE vec vec_splat(float x) { return x - (vec){0}; }

// Loads the first `count` floats, and `rest` in the other lanes.
INLINE vec vec_load_first(const float *from, int count, float rest) {
    if (count >= LANES) return vec_load(from);
    vec v = vec_splat(rest);
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE void vec_store_first(float *to, vec v, int count) {
    if (count >= LANES) {
        vec_store(to, v);
        return;
    }
    for (int i = 0; i < count; i++) to[i] = v[i];
}

INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec vec_abs(vec x) { return (vec)((uvec)x & 0x7fffffff); }

// a * b + c
INLINE vec vec_fma(vec a, vec b, vec c) {
#if defined(USE_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(USE_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Gives b where a is NaN.
INLINE vec vec_max(vec a, vec b) {
#if defined(USE_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(USE_AVX2)
    return _mm256_max_ps(a, b);
#else
    return vec_select(a > b, a, b);
#endif
}

INLINE bool vec_any(ivec mask) {
#if defined(USE_AVX512)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(USE_AVX2)
    return _mm256_movemask_ps((vec)mask);
#elif defined(USE_NEON)
    return vmaxvq_u32((uvec)mask);
#else
    int any = 0;
    for (int i = 0; i < LANES; i++) any |= mask[i];
    return any;
#endif
}

INLINE float vec_largest(vec v) {
    float lanes[LANES];
    vec_store(lanes, v);
    UNROLL for (int half = LANES / 2; half > 0; half /= 2)
        UNROLL for (int i = 0; i < half; i++) lanes[i] = MAX(lanes[i + half], lanes[i]);
    return lanes[0];
}

INLINE float vec_total(vec v) {
    float lanes[LANES];
    vec_store(lanes, v);
    UNROLL for (int half = LANES / 2; half > 0; half /= 2)
        UNROLL for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

// 2 to the power of x, for x <= 0, to within 3 parts in 10^7. Gives 0 below 2^-126.
INLINE vec vec_exp2(vec x) {
    // Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
    const vec rounder = vec_splat(0x1.8p23f + 127);
    x = vec_max(vec_splat(-127), x);
    vec rounded = x + rounder;
    vec f = x - (rounded - rounder);
    // A polynomial for 2^f, evaluated in pairs of terms to keep its chain short.
    vec square = f * f;
    vec low = vec_fma(f, vec_splat(0.693147004f), vec_splat(1));
    vec middle = vec_fma(f, vec_splat(0.0555073395f), vec_splat(0.240222424f));
    vec high = vec_fma(f, vec_splat(0.00132647355f), vec_splat(0.00967151765f));
    vec p = vec_fma(vec_fma(high, square, middle), square, low);
    return p * (vec)((uvec)rounded << 23);
}

#define LOG2_E 1.44269504088896341f
