// Matrices in 4 bits: how their panels are laid out, and what is done with those.
//
// A panel holds one group after another: the columns' scales in the type that they came in, their
// zeros if there are any, and the codes. A column's word of codes has WORD_CODES inputs, the first
// four in the low halves of its bytes, and the columns' words lie side by side.
#pragma once

#include "tile.h"

#define WORD_CODES 8
#define CODE_STEP_BYTES (TILE_COLS * sizeof(uint32_t))
#define FOUR_BIT_TILE_ROWS 4  // the two halves of the codes take the registers of two rows

// Both kinds of code stand for an integer from 0 to 24, less a zero. E2M1's values are doubled to
// that end, and its scales halved.
#define INT4_ZERO 8
#define E2M1_ZERO 12
#define E2M1_INTEGERS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

INLINE size_t scale_bytes(ScaleType type) {
    return type == SCALE_FLOAT32 ? 4 : type == SCALE_E4M3 || type == SCALE_E8M0 ? 1 : 2;
}

INLINE size_t group_header_bytes(FourBitForm form) {
    return TILE_COLS * (scale_bytes(form.scale_type) + form.has_zeros);
}

INLINE size_t group_bytes(const Matrix *m) {
    return group_header_bytes(m->four_bit) + m->group / WORD_CODES * CODE_STEP_BYTES;
}

// Where the group that holds an input starts.
INLINE char *group_at(const Matrix *m, int panel, int input) {
    return m->panels + ((size_t)panel * (m->inputs / m->group) + input / m->group) * group_bytes(m);
}

INLINE uvec load_bytes(const char *from) {
#if defined(USE_AVX512)
    return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
#elif defined(USE_AVX2)
    return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
#else
    return (uvec)__builtin_convertvector(vec_load_int8(from, 0), ivec) & 0xff;
#endif
}

// Vector `index` of a group's scales. E8M0's 2^-127 is read as 0, and its NaN as infinity.
INLINE vec load_scales(ScaleType type, const char *group, int index) {
    const char *from = group + index * LANES * scale_bytes(type);
    switch (type) {
    case SCALE_BFLOAT16: return vec_load_bfloat16(from);
    case SCALE_FLOAT16: return vec_load_half(from);
    case SCALE_FLOAT32: return vec_load(from);
    case SCALE_E4M3: return vec_load_fp8(group, index) * (FP8_UNIT / 2);
    default: return (vec)(load_bytes(from) << 23) * 0.5f;
    }
}

INLINE uvec load_zeros(FourBitForm form, const char *group, int index) {
    if (!form.has_zeros) return (form.codes == E2M1 ? E2M1_ZERO : INT4_ZERO) + (uvec){0};
    return load_bytes(group + TILE_COLS * scale_bytes(form.scale_type) + index * LANES);
}

// The integers that the low or the high halves of the bytes stand for, one in each byte.
INLINE uvec code_integers(bool e2m1, uvec words, int half) {
    typedef uint8_t bytes __attribute__((vector_size(sizeof(uvec)), unused));
    uvec codes = words >> 4 * half & 0x0f0f0f0f;
    if (!e2m1) return codes;
#if defined(USE_AVX512)
    const bytes table = {E2M1_INTEGERS, E2M1_INTEGERS, E2M1_INTEGERS, E2M1_INTEGERS};
    return (uvec)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(USE_AVX2)
    const bytes table = {E2M1_INTEGERS, E2M1_INTEGERS};
    return (uvec)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(USE_NEON)
    return (uvec)vqtbl1q_u8((uint8x16_t){E2M1_INTEGERS}, (uint8x16_t)codes);
#else
    static const uint8_t table[] = {E2M1_INTEGERS};
    bytes integers = (bytes)codes;
    for (size_t i = 0; i < sizeof integers; i++) integers[i] = table[integers[i]];
    return (uvec)integers;
#endif
}

// The unpacked tensors of a matrix, as in `Weights`. rows: for each column, its row or -1.
void four_bit_pack_panel(const Matrix *m, int panel, const int *rows, const Weights *from);

// The weights of a panel's inputs from `first` to `end`, both multiples of WORD_CODES, as float32.
// They lack the row scales, and are in the order of the codes.
void four_bit_widen(const Matrix *m, int panel, int first, int end, PanelRow *out);

void four_bit_row(const Matrix *m, int output, float *out);

// Few rows take several panels, as in `tile_panels`.
INLINE int four_bit_tile_panels(int rows) {
    return MIN(tile_panels(rows), MAX(FOUR_BIT_TILE_ROWS / rows, 1));
}

// As `tile_run`, for inputs in Int8Blocks. Its steps are words of codes, in whole groups.
void four_bit_tile_run(const Tile *t, const Matrix *m, int rows, int panels);
