// The innermost loops of a matmul of 4-bit weights with inputs in int8.
//
// A block's sum of (integer - zero) * input is exact, and so the same on every processor. It starts
// from the zero times the negated sum of the inputs, so that the integers stay unsigned.
#include "four_bit.h"

#define CODES_AHEAD_BYTES (6 * CODE_STEP_BYTES)

#if defined(USE_AVX512)
#define X86(name, a, b) (uvec) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined(USE_AVX2)
#define X86(name, a, b) (uvec) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif

// x86 without VNNI keeps a column's sum in the two 16-bit halves of its lane until the block ends.
// They may wrap on the way, but each ends within 16 * 16 * 127.
#if defined(X86) && !defined(USE_VNNI)
#define HALF_SUMS
#endif

// A column's zero as `start_block` takes it.
INLINE uvec spread_zeros(uvec zeros) {
#if defined(X86)
    return zeros | zeros << 16;
#else
    return zeros;
#endif
}

INLINE uvec start_block(uvec zeros, const Int8Block *block) {
#if defined(HALF_SUMS)
    return X86(mullo_epi16, zeros, splat_word(block->negated_sums));
#elif defined(X86)
    return X86(madd_epi16, zeros, splat_word(block->negated_sums));
#else
    return zeros * (uint32_t)(block->negated_sums[0] + block->negated_sums[1]);
#endif
}

INLINE uvec add_products(uvec sum, uvec integers, uvec x) {
#if defined(HALF_SUMS)
    sum = X86(add_epi16, sum, X86(maddubs_epi16, integers, x));
    __asm__("" : "+v"(sum));  // or the compiler reorders the additions, and runs out of registers
    return sum;
#else
    return (uvec)vec_dot_int8(&x, &integers, (ivec)sum);
#endif
}

INLINE vec end_block(uvec sum) {
#if defined(HALF_SUMS)
    sum = X86(madd_epi16, sum, 0x00010001 + (uvec){0});
#endif
    return __builtin_convertvector((ivec)sum, vec);
}

INLINE void fetch_ahead(const Tile *t, const char *codes, const char *ahead, int rows, int panels) {
    UNROLL for (size_t line = 0; line < CODE_STEP_BYTES; line += CACHE_LINE) {
        if (ONE_STREAM && rows == 1) {
            __builtin_prefetch(codes + ONE_STREAM_AHEAD_BYTES + line, 0, 0);
        } else if (panels > 1) {
            UNROLL for (int p = 0; p < panels; p++)
                __builtin_prefetch(codes + p * t->panels_apart + CODES_AHEAD_BYTES + line, 0, 3);
        } else if (!line || line < t->ahead_bytes) {
            __builtin_prefetch(ahead + line, 0, 2);
        }
    }
}

#define EACH_VECTOR \
    UNROLL for (int p = 0; p < panels; p++) UNROLL for (int v = 0; v < TILE_VECS; v++)
#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define BLOCK(r) ((const Int8Block *)((const char *)t->in[r] + at))

typedef uvec WordRow[TILE_VECS];

// One step: a word of each column's codes, with their inputs in the block at byte `at` of each row.
INLINE void add_word(const Tile *t, size_t at, size_t word, WordRow *sums, bool e2m1, int rows,
                     int panels) {
    const char *codes = t->weights + word * CODE_STEP_BYTES;
    fetch_ahead(t, codes, t->ahead + word * t->ahead_bytes, rows, panels);
    UNROLL for (int p = 0; p < panels; p++, codes += t->panels_apart) {
        UNROLL for (int half = 0; half < 2; half++) {
            WordRow w;
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                w[v] = code_integers(e2m1, (uvec)vec_load(codes + v * sizeof(vec)), half);
            EACH_ROW {
                uvec x = splat_word(BLOCK(r)->values + word * WORD_CODES + 4 * half);
                uvec *sum = sums[p * rows + r];
                UNROLL for (int v = 0; v < TILE_VECS; v++) sum[v] = add_products(sum[v], w[v], x);
            }
        }
    }
}

INLINE void load_header(const Tile *t, FourBitForm form, PanelRow *scales, WordRow *zeros,
                        bool e2m1, int panels) {
#define GROUP(p) (t->weights + (p) * t->panels_apart)
#define LOAD_SCALES(type) \
    do { EACH_VECTOR scales[p][v] = load_scales(type, GROUP(p), v); } while (0)
    if (e2m1 && form.scale_type == SCALE_E4M3) LOAD_SCALES(SCALE_E4M3);
    else if (e2m1) LOAD_SCALES(SCALE_E8M0);
    else if (form.scale_type == SCALE_BFLOAT16) LOAD_SCALES(SCALE_BFLOAT16);
    else if (form.scale_type == SCALE_FLOAT16) LOAD_SCALES(SCALE_FLOAT16);
    else LOAD_SCALES(SCALE_FLOAT32);
    if (e2m1 || !form.has_zeros) return;
    EACH_VECTOR zeros[p][v] = spread_zeros(load_zeros(form, GROUP(p), v));
}

// `unrolled` is only for blocks of LARGEST_BLOCK.
INLINE void add_groups(const Tile *tile, const Matrix *m, int block, bool unrolled, bool e2m1,
                       int rows, int panels) {
    Tile copy = *tile, *t = &copy;  // which the stores of sums cannot be thought to change
    const FourBitForm form = m->four_bit;
    const size_t words = block / WORD_CODES;
    PanelRow scales[FOUR_BIT_TILE_ROWS];
    WordRow zeros[FOUR_BIT_TILE_ROWS], sums[FOUR_BIT_TILE_ROWS];
    EACH_VECTOR zeros[p][v] = spread_zeros((e2m1 ? E2M1_ZERO : INT4_ZERO) + (uvec){0});
    const size_t group_apart = m->group / block * block_bytes(block);
    const size_t end = t->steps / words * block_bytes(block);
    for (size_t at = 0; at < end;) {
        load_header(t, form, scales, zeros, e2m1, panels);
        t->weights += group_header_bytes(form);
        const size_t group_end = at + group_apart;
        do {
            EACH_VECTOR EACH_ROW sums[p * rows + r][v] = start_block(zeros[p][v], BLOCK(r));
            if (unrolled) {
                UNROLL for (size_t word = 0; word < LARGEST_BLOCK / WORD_CODES; word++)
                    add_word(t, at, word, sums, e2m1, rows, panels);
            } else {
                NO_UNROLL for (size_t word = 0; word < words; word++)
                    add_word(t, at, word, sums, e2m1, rows, panels);
            }
            float input_scales[FOUR_BIT_TILE_ROWS];
            EACH_ROW input_scales[r] = BLOCK(r)->scale;
            EACH_VECTOR EACH_ROW t->sums[p * rows + r][v] =
                vec_fma(end_block(sums[p * rows + r][v]), scales[p][v] * input_scales[r],
                        t->start[p * rows + r][v]);
            t->start = t->sums;
            t->weights += words * CODE_STEP_BYTES;
            t->ahead += words * t->ahead_bytes;
        } while ((at += block_bytes(block)) < group_end);
    }
}

INLINE void run_shaped(const Tile *t, const Matrix *m, int rows, int panels) {
    if (panels > four_bit_tile_panels(rows)) return;
    // Unrolling speeds up whole tiles of several rows, and slows one row, which waits on memory.
    const bool unroll = rows > 1 && rows * panels == FOUR_BIT_TILE_ROWS;
    const int block = block_inputs(m);
    if (m->four_bit.codes == E2M1) add_groups(t, m, block, false, true, rows, panels);
    else if (unroll && block == LARGEST_BLOCK)
        add_groups(t, m, LARGEST_BLOCK, true, false, rows, panels);
    else add_groups(t, m, block, false, false, rows, panels);
}

void four_bit_tile_run(const Tile *t, const Matrix *m, int rows, int panels) {
#define SHAPE(r, p) case r * 8 + p: run_shaped(t, m, r, p); break;
    switch (rows * 8 + panels) {
        SHAPE(1, 1) SHAPE(1, 2) SHAPE(1, 3) SHAPE(1, 4)
        SHAPE(2, 1) SHAPE(2, 2) SHAPE(3, 1) SHAPE(4, 1)
    }
}
