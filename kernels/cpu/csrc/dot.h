// Dot products of the narrow numbers in each 32-bit lane: two bfloat16s, or four int8s.
#pragma once

#include "narrow.h"

// Without the processor's own, bfloat16s are widened instead. -DEMULATE_BFLOAT16_DOT computes
// what x86's instruction does, more slowly, which lets any host test it and measure its rounding.
// Sapphire Rapids runs that instruction at half the rate of float32, so Intel's cores from then on,
// which are those with AVX-VNNI, do without it.
#if defined(USE_AVX512) && defined(__AVX512BF16__) && !(INTEL && defined(__AVXVNNI__))
#define USE_AVX512_BF16
#define BFLOAT16_DOT_NAME " BF16"
#elif defined(USE_NEON) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define USE_NEON_BF16
#define BFLOAT16_DOT_NAME " BF16"
#elif defined(EMULATE_BFLOAT16_DOT)
#define BFLOAT16_DOT_NAME " emulated-BF16"
#else
#define BFLOAT16_DOT_NAME ""
#endif
#define HAS_BFLOAT16_DOT (sizeof BFLOAT16_DOT_NAME > 1)

INLINE uvec splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (uvec){0};
}

INLINE vec vec_dot_bfloat16(uvec a, uvec b, vec sum) {
#if defined(USE_AVX512_BF16)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(USE_NEON_BF16)
    return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#else
    sum = vec_fma((vec)(a & 0xffff0000), (vec)(b & 0xffff0000), sum);
    return vec_fma((vec)(a << 16), (vec)(b << 16), sum);
#endif
}

// Rounds two vectors to the nearest bfloat16s, and stores them in order in the room of one.
INLINE void store_bfloat16(float *to, vec first, vec second) {
#if defined(USE_AVX512_BF16)
    vec_store(to, (vec)_mm512_cvtne2ps_pbh(second, first));
#elif defined(USE_NEON_BF16)
    vec_store(to, vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second)));
#else
    hvec both[] = {__builtin_convertvector(vec_to_bfloat16(first), hvec),
                   __builtin_convertvector(vec_to_bfloat16(second), hvec)};
    memcpy(to, both, sizeof both);
#endif
}

// sum += x * weight, where the operands' lanes hold one float32 or, with `pairs`, two bfloat16s.
INLINE vec vec_multiply_add(bool pairs, const float *x, vec weight, vec sum) {
    return pairs ? vec_dot_bfloat16(splat_word(x), (uvec)weight, sum)
                 : vec_fma(vec_splat(*x), weight, sum);
}

// x86 multiplies unsigned bytes by signed ones, so there weights are stored with INT8_OFFSET added.
// Without VNNI it sums pairs of products in 16 bits, and two words' sums are added before they are
// widened. `quantize_row` chooses its scales so that those cannot overflow.
#if (defined(USE_AVX512) && defined(__AVX512VNNI__)) || (defined(USE_AVX2) && defined(__AVXVNNI__))
#define USE_VNNI
#define INT8_DOT_NAME " VNNI"
#elif defined(USE_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define USE_NEON_DOT
#define INT8_DOT_NAME " DotProd"
#else
#define INT8_DOT_NAME ""
#endif

#if defined(USE_AVX512) || defined(USE_AVX2)
#define INT8_OFFSET 128
#else
#define INT8_OFFSET 0
#endif

#if INT8_OFFSET && !defined(USE_VNNI)
#define INT8_WORDS 2
#define INT8_TILE_ROWS 4  // a second word of weights takes the registers of two rows
#else
#define INT8_WORDS 1
#define INT8_TILE_ROWS TILE_ROWS
#endif

// x, w: [INT8_WORDS]. The sum is exact, and so the same on every processor.
INLINE ivec vec_dot_int8(const uvec *x, const uvec *w, ivec sum) {
#if defined(USE_VNNI) && defined(USE_AVX512)
    return (ivec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w[0], (__m512i)x[0]);
#elif defined(USE_VNNI)
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w[0], (__m256i)x[0]);
#elif defined(USE_AVX512)
    __m512i pairs = _mm512_add_epi16(_mm512_maddubs_epi16((__m512i)w[0], (__m512i)x[0]),
                                     _mm512_maddubs_epi16((__m512i)w[1], (__m512i)x[1]));
    return sum + (ivec)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(USE_AVX2)
    __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)w[0], (__m256i)x[0]),
                                     _mm256_maddubs_epi16((__m256i)w[1], (__m256i)x[1]));
    return sum + (ivec)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(USE_NEON_DOT)
    return vdotq_s32(sum, (int8x16_t)w[0], (int8x16_t)x[0]);
#elif defined(USE_NEON)
    int8x16_t a = (int8x16_t)w[0], b = (int8x16_t)x[0];
    int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    return vpadalq_s16(sum, vpaddq_s16(low, high));
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8)
        sum += ((ivec)(x[0] << shift) >> 24) * ((ivec)(w[0] << shift) >> 24);
    return sum;
#endif
}
