// Numbers of fewer than 32 bits, their exact widening to float32 vectors, and rounding to them.
#pragma once

#include "core.h"
#include "simd.h"

INLINE size_t element_bytes(ElementType type) {
    return type == FLOAT32 ? 4 : type == INT8 || type == FLOAT8 || type == INT8_DOT ? 1 : 2;
}

typedef int8_t bvec __attribute__((vector_size(LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

INLINE vec widen_halves(hvec halves) {
#if defined(USE_AVX512)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(USE_AVX2)
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(USE_NEON)
    return vcvt_f32_f16((float16x4_t)halves);
#else
    uvec bits = __builtin_convertvector(halves, uvec), size = bits & 0x7fff;
    vec normal = (vec)((size << 13) + (112u << 23));
    vec subnormal = __builtin_convertvector((ivec)size, vec) * 0x1p-24f;
    vec wide = vec_select(size < 0x400, subnormal, normal);
    wide = vec_select(size >= 0x7c00, (vec)((uvec)normal | 0x7f800000), wide);
    return (vec)((uvec)wide | (bits & 0x8000) << 16);
#endif
}

INLINE vec vec_load_half(const void *from) {
    hvec halves;
    memcpy(&halves, from, sizeof halves);
    return widen_halves(halves);
}

INLINE vec vec_load_bfloat16(const void *from) {
#if defined(USE_AVX512)
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
#elif defined(USE_AVX2)
    return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
#else
    hvec halves;
    memcpy(&halves, from, sizeof halves);
    return (vec)(__builtin_convertvector(halves, uvec) << 16);
#endif
}

// With AVX-512 four vectors of int8 are interleaved, and each byte goes to the top of its lane.
// That is cheaper than extending its sign across lanes, and makes it too large by 1 / INT8_UNIT.
#if defined(USE_AVX512)
#define INT8_INTERLEAVED 4
#define INT8_UNIT 0x1p-24f
#else
#define INT8_INTERLEAVED 1
#define INT8_UNIT 1.0f
#endif

// The 8-bit loads give vector `index` from `from`, to be multiplied by the type's unit. They may
// read its neighbours too, and the compiler then shares the first steps between them.
INLINE vec vec_load_int8(const char *from, int index) {
#if defined(USE_AVX512)
    uvec all = (uvec)vec_load(from), firsts = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    __m512i picks = (__m512i)((firsts + index) << 24 | 0x808080);
    uvec top = index == 0   ? all << 24
               : index == 3 ? all & 0xff000000
                            : (uvec)_mm512_shuffle_epi8((__m512i)all, picks);
    return _mm512_cvtepi32_ps((__m512i)top);
#elif defined(USE_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)(from + index * 8))));
#elif defined(USE_NEON)
    int16x8_t pair = vmovl_s8(vld1_s8((const int8_t *)from + index / 2 * 8));
    return vcvtq_f32_s32(index % 2 ? vmovl_high_s16(pair) : vmovl_s16(vget_low_s16(pair)));
#else
    bvec bytes;
    memcpy(&bytes, from + index * LANES, sizeof bytes);
    return __builtin_convertvector(__builtin_convertvector(bytes, ivec), vec);
#endif
}

// A float8 e4m3 whose fields are moved into a float16 is too small by this factor, subnormals
// included. Its NaN is read as 480.
#define FP8_UNIT 256.0f
#define FP8_FIELDS 0xbf80

INLINE vec vec_load_fp8(const char *from, int index) {
    typedef uint16_t pair_vec __attribute__((vector_size(4 * LANES), unused));
    const void *pair = from + index / 2 * 2 * LANES;
#if defined(USE_AVX512)
    pair_vec both = (pair_vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(pair)) << 7 & FP8_FIELDS;
    return widen_halves((hvec)(index % 2 ? _mm512_extracti64x4_epi64((__m512i)both, 1)
                                         : _mm512_castsi512_si256((__m512i)both)));
#elif defined(USE_AVX2)
    pair_vec both = (pair_vec)_mm256_cvtepi8_epi16(_mm_loadu_si128(pair)) << 7 & FP8_FIELDS;
    return widen_halves((hvec)(index % 2 ? _mm256_extracti128_si256((__m256i)both, 1)
                                         : _mm256_castsi256_si128((__m256i)both)));
#elif defined(USE_NEON)
    pair_vec both = (pair_vec)vshll_n_s8(vld1_s8(pair), 7) & FP8_FIELDS;
    return widen_halves(index % 2 ? vget_high_u16(both) : vget_low_u16(both));
#else
    bvec bytes;
    memcpy(&bytes, (const char *)pair + index % 2 * LANES, sizeof bytes);
    return widen_halves(__builtin_convertvector(bytes, hvec) << 7 & FP8_FIELDS);
#endif
}

// Clamps to `largest`, and rounds to the nearest float of `bits` bits, `fraction` of them after the
// point, with ties to even. Gives its code in each lane.
INLINE uvec vec_to_narrow(vec x, int bits, int fraction, float largest) {
    const uint32_t sign = 1 << (bits - 1), dropped = 23 - fraction;
    const uint32_t rebias = 128 - (sign >> fraction) / 2;
    uvec size = (uvec)vec_select(vec_abs(x) < largest, vec_abs(x), vec_splat(largest));
    uvec normal = (size + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
    uvec least_normal = ((rebias + 1) << 23) + (uvec){0};
    // The last place of this sum is a subnormal's.
    vec subnormal = (vec)size + (vec)(least_normal + (dropped << 23));
    normal -= rebias << fraction;
    uvec code = (uvec)vec_select(size < least_normal, subnormal, (vec)normal);
    return ((code | (uvec)(x != x)) & (sign - 1)) | ((uvec)x >> (32 - bits) & sign);
}

INLINE uvec vec_to_fp8(vec x) { return vec_to_narrow(x, 8, 3, 448); }

INLINE uvec vec_to_half(vec x) { return vec_to_narrow(x, 16, 10, 65504); }

INLINE uvec vec_to_bfloat16(vec x) {
    uvec rounded = ((uvec)x + 0x7fff + ((uvec)x >> 16 & 1)) | (uvec)(x != x);
    return rounded >> 16;
}
