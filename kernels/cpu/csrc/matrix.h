// Weights in the type that they came in, packed in the order in which a matmul reads them.
//
// A panel is TILE_COLS outputs wide and holds, for each step in turn, the weights of those outputs.
// A step is one input, or as many as a dot product takes in one lane. Zeros pad the last panel and
// the last steps. four_bit.h has the layout of a panel in 4 bits.
#pragma once

#include "dot.h"
#include "team.h"
#include "weights.h"

#define INT8_GROUP 64  // inputs of an INT8_DOT matrix that are rounded with one scale

struct Matrix {
    ElementType type;  // in 4 bits, that of the arithmetic: FLOAT32 or INT8_DOT
    int outputs, inputs;
    // There are two rows of weights for each output, a gate and a value. The first half of a
    // panel is gates, and the second half their values.
    bool gated;
    bool biased;
    int group;  // in 8 or 4 bits, how many inputs share a scale
    GluKind glu;
    float limit;
    char *panels;
    float *bias;  // [panels, TILE_COLS], if biased
    float *scales;  // in 8 bits: [panels, groups, TILE_COLS]. In 4 bits, any row scales likewise.
    FourBitForm four_bit;
    int32_t *order;  // [inputs], if `four_bit.has_order`
};

INLINE bool is_four_bit(const Matrix *m) { return m->four_bit.codes != NO_CODES; }

INLINE bool is_scaled(ElementType type) { return element_bytes(type) == 1; }

INLINE int step_inputs(ElementType type) {
    return type == INT8_DOT ? 4 : type == BFLOAT16_DOT ? 2 : 1;
}

INLINE bool is_widened(ElementType type) { return step_inputs(type) * element_bytes(type) < 4; }

INLINE size_t step_bytes(ElementType type) {
    return TILE_COLS * step_inputs(type) * element_bytes(type);
}

INLINE int step_count(const Matrix *m) {
    int inputs = m->type == INT8_DOT ? ROUND_UP(m->inputs, INT8_GROUP) : m->inputs;
    return CEIL_DIV(inputs, step_inputs(m->type));
}

// Of the floats in `scales`, for each column.
INLINE int group_count(const Matrix *m) {
    if (is_four_bit(m)) return m->four_bit.has_row_scales;
    return is_scaled(m->type) ? m->inputs / m->group : 0;
}

INLINE int panel_outputs(const Matrix *m) { return m->gated ? TILE_COLS / 2 : TILE_COLS; }

INLINE int panel_count(const Matrix *m) { return CEIL_DIV(m->outputs, panel_outputs(m)); }

// Not for a matrix in 4 bits, and neither is `step_count`.
INLINE size_t panel_bytes(const Matrix *m) { return step_count(m) * step_bytes(m->type); }

INLINE float *group_scales(const Matrix *m, int panel, int group) {
    return m->scales + ((size_t)panel * group_count(m) + group) * TILE_COLS;
}

// Vector `index` of one step's weights in a panel, widened unless it is for a dot product. In
// BFLOAT16 two vectors are interleaved, so that one load, a shift and a mask widen both.
INLINE vec load_weights(ElementType type, const char *weights, int index) {
    if (!is_widened(type)) return vec_load(weights + index * sizeof(vec));
    if (type == FLOAT16) return vec_load_half(weights + index * sizeof(vec) / 2);
    if (type == INT8) return vec_load_int8(weights, index);
    if (type == FLOAT8) return vec_load_fp8(weights, index);
    uvec pairs = (uvec)vec_load(weights + index / 2 * sizeof(vec));
    return (vec)(index % 2 ? pairs & 0xffff0000 : pairs << 16);
}

// What `matrix_place` takes, from the start of a cache line.
size_t matrix_bytes(const Matrix *m);
void matrix_place(Matrix *m, char *memory);

// Packs matrix `index` of a stack, after those before it. Its values are discarded on the way, so
// that it is never in memory twice.
void matrix_pack(Team *team, const Matrix *m, const Weights *from, int index);

// Widens one output's weights into out: [inputs]. This is how an embedding is looked up.
void matrix_row(const Matrix *m, int output, float *out);
