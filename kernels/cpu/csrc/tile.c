// The innermost loops of a matmul, one for each type and shape.
#include "tile.h"

#define L1_AHEAD_BYTES 1024  // Intel's cores read faster when weights are also fetched into L1
#define STREAM_AHEAD_BYTES 3072

#define EACH_SUM                                                                  \
    UNROLL for (int p = 0; p < panels; p++) UNROLL for (int r = 0; r < rows; r++) \
        UNROLL for (int v = 0; v < TILE_VECS; v++)

#define FETCH(from, first_byte, locality)                                          \
    UNROLL for (size_t line = first_byte; line < step_bytes(type); line += CACHE_LINE) \
        __builtin_prefetch((from) + line, 0, locality)

INLINE void fetch_ahead(const Tile *t, const char *weights, const char *ahead, ElementType type,
                        int rows, int panels) {
    if (ONE_STREAM && rows == 1) {
        FETCH(weights + ONE_STREAM_AHEAD_BYTES, 0, 0);
        return;
    }
    // Elsewhere, several streams need help only if they move by at most a line for each input.
    const bool slow = panels > 1 && TILE_COLS * element_bytes(type) <= CACHE_LINE;
    const bool to_l1 = INTEL && (panels > 1 || LANES == 16);  // AVX2's steps are too short for it
    UNROLL for (int p = 0; p < panels; p++, weights += t->panels_apart) {
        if (to_l1) FETCH(weights + L1_AHEAD_BYTES * MIN(panels, 2), 0, 3);
        else if (slow) FETCH(weights + STREAM_AHEAD_BYTES, 0, 2);
    }
    if (panels > 1) return;
    __builtin_prefetch(ahead, 0, 2);
    if (__builtin_expect(t->ahead_bytes > CACHE_LINE, rows <= 3)) FETCH(ahead, CACHE_LINE, 2);
}

INLINE void add_floats(const Tile *tile, ElementType type, int rows, int panels, bool widening) {
    const Tile t = *tile;  // which the stores of widened weights cannot be thought to change
    vec sums[TILE_ROWS][TILE_VECS];
    EACH_SUM sums[p * rows + r][v] = t.start[p * rows + r][v];
    const char *weights = t.weights, *ahead = t.ahead;
    for (size_t k = 0; k < t.steps; k++, weights += step_bytes(type), ahead += t.ahead_bytes) {
        fetch_ahead(&t, weights, ahead, type, rows, panels);
        UNROLL for (int p = 0; p < panels; p++) {
            vec w[TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++) {
                w[v] = load_weights(type, weights + p * t.panels_apart, v);
                if (widening) t.widened[k][v] = w[v];
            }
            UNROLL for (int r = 0; r < rows; r++) {
                vec *sum = sums[p * rows + r];
                UNROLL for (int v = 0; v < TILE_VECS; v++)
                    sum[v] = vec_multiply_add(type == BFLOAT16_DOT, t.in[r] + k, w[v], sum[v]);
            }
        }
    }
    EACH_SUM t.sums[p * rows + r][v] = sums[p * rows + r][v];
}

INLINE void add_int8s(const Tile *tile, int rows, int panels) {
    enum { STEPS = INT8_GROUP / 4 };
    const Tile t = *tile;
    const size_t step = step_bytes(INT8_DOT);
    const char *weights = t.weights, *ahead = t.ahead;
    const PanelRow *before = t.start;
    for (size_t g = 0; g < t.steps / STEPS; g++, before = t.sums) {
#define GROUP(r) ((const Int8Group *)t.in[r] + g)
        ivec sums[TILE_ROWS][TILE_VECS];
        EACH_SUM sums[p * rows + r][v] = GROUP(r)->start + (ivec){0};
        NO_UNROLL for (size_t k = 0; k < STEPS; k += INT8_WORDS, weights += INT8_WORDS * step) {
            UNROLL for (int i = 0; i < INT8_WORDS; i++, ahead += t.ahead_bytes)
                fetch_ahead(&t, weights + i * step, ahead, INT8_DOT, rows, panels);
            UNROLL for (int p = 0; p < panels; p++) {
                uvec w[TILE_VECS][INT8_WORDS], x[INT8_WORDS];
                UNROLL for (int v = 0; v < TILE_VECS; v++)
                    UNROLL for (int i = 0; i < INT8_WORDS; i++)
                        w[v][i] = (uvec)load_weights(
                            INT8_DOT, weights + p * t.panels_apart + i * step, v);
                UNROLL for (int r = 0; r < rows; r++) {
                    ivec *sum = sums[p * rows + r];
                    UNROLL for (int i = 0; i < INT8_WORDS; i++)
                        x[i] = splat_word(GROUP(r)->words + k + i);
                    UNROLL for (int v = 0; v < TILE_VECS; v++)
                        sum[v] = vec_dot_int8(x, w[v], sum[v]);
                }
            }
        }
        EACH_SUM t.sums[p * rows + r][v] =
            vec_fma(__builtin_convertvector(sums[p * rows + r][v], vec),
                    vec_splat(GROUP(r)->scale), before[p * rows + r][v]);
    }
}

INLINE void run_shaped(const Tile *t, ElementType type, int rows, int panels) {
    if (rows > tile_rows(type) || panels > tile_panels(rows)) return;
    if (type == INT8_DOT) add_int8s(t, rows, panels);
    else add_floats(t, type, rows, panels, false);
}

INLINE void run_typed(const Tile *t, ElementType type, int rows, int panels) {
#define SHAPE(r, p) case r * 8 + p: run_shaped(t, type, r, p); break;
    switch (rows * 8 + panels) {
        SHAPE(1, 1) SHAPE(1, 2) SHAPE(1, 3) SHAPE(1, 4) SHAPE(1, 5) SHAPE(1, 6)
        SHAPE(2, 1) SHAPE(2, 2) SHAPE(2, 3) SHAPE(3, 1) SHAPE(3, 2)
        SHAPE(4, 1) SHAPE(5, 1) SHAPE(6, 1)
    }
}

void tile_run(const Tile *t, ElementType type, int rows, int panels) {
    switch (type) {
    case BFLOAT16: run_typed(t, BFLOAT16, rows, panels); break;
    case FLOAT16: run_typed(t, FLOAT16, rows, panels); break;
    case FLOAT32: run_typed(t, FLOAT32, rows, panels); break;
    case INT8: run_typed(t, INT8, rows, panels); break;
    case FLOAT8: run_typed(t, FLOAT8, rows, panels); break;
    case BFLOAT16_DOT: if (HAS_BFLOAT16_DOT) run_typed(t, BFLOAT16_DOT, rows, panels); break;
    case INT8_DOT: run_typed(t, INT8_DOT, rows, panels); break;
    }
}

void tile_run_widening(const Tile *t, ElementType type) {
    if (type == BFLOAT16) add_floats(t, BFLOAT16, TILE_ROWS, 1, true);
    if (type == FLOAT16) add_floats(t, FLOAT16, TILE_ROWS, 1, true);
    if (type == INT8) add_floats(t, INT8, TILE_ROWS, 1, true);
    if (type == FLOAT8) add_floats(t, FLOAT8, TILE_ROWS, 1, true);
}
