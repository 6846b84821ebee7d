// Weights in the type that they came in, packed in the order in which a matmul reads them.
//
// A panel is TILE_COLS outputs wide and holds, for each input in turn, the weights of those
// outputs. The last panel is padded with zeros.
#pragma once

#include "core.h"
#include "narrow.h"
#include "team.h"

typedef enum { BFLOAT16, FLOAT16, FLOAT32, INT8, FLOAT8 } WeightType;

struct Matrix {
    WeightType type;
    int outputs, inputs;
    // There are two rows of weights for each output, a gate and a value. The first half of a
    // panel is gates, and the second half their values.
    bool gated;
    bool biased;
    int group;  // in 8 bits, how many inputs share a scale
    char *panels;
    float *bias;  // [panels, TILE_COLS], if biased
    float *scales;  // in 8 bits: [panels, groups, TILE_COLS]
};

INLINE bool is_scaled(WeightType type) { return type == INT8 || type == FLOAT8; }

INLINE int weight_bytes(WeightType type) { return is_scaled(type) ? 1 : type == FLOAT32 ? 4 : 2; }

INLINE int group_count(const Matrix *m) { return is_scaled(m->type) ? m->inputs / m->group : 0; }

INLINE int panel_outputs(const Matrix *m) { return m->gated ? TILE_COLS / 2 : TILE_COLS; }

INLINE int panel_count(const Matrix *m) { return CEIL_DIV(m->outputs, panel_outputs(m)); }

INLINE size_t panel_bytes(const Matrix *m) {
    return (size_t)m->inputs * TILE_COLS * weight_bytes(m->type);
}

// Vector `index` of one input's weights in a panel. In bfloat16 two vectors are interleaved, so
// that one load, a shift and a mask widen both.
INLINE vec widen(WeightType type, const char *weights, int index) {
    if (type == FLOAT32) return vec_load(weights + index * sizeof(vec));
    if (type == FLOAT16) return vec_load_half(weights + index * sizeof(vec) / 2);
    if (type == INT8) return vec_load_int8(weights, index);
    if (type == FLOAT8) return vec_load_fp8(weights, index);
    uvec pairs = (uvec)vec_load(weights + index / 2 * sizeof(vec));
    return (vec)(index % 2 ? pairs & 0xffff0000 : pairs << 16);
}

// What `matrix_place` takes, from the start of a cache line.
size_t matrix_bytes(const Matrix *m);
void matrix_place(Matrix *m, char *memory);

// weights: [outputs, inputs] of the matrix's type; if it is gated, all gates and then all values.
// bias: one for each row of weights, or NULL. scales: [rows of weights, groups], in 8 bits.
// The weights are discarded on the way, so that the matrix is never in memory twice.
void matrix_pack(Team *team, const Matrix *m, void *weights, const float *bias,
                 const float *scales);

// Widens one output's weights into out: [inputs]. This is how an embedding is looked up.
void matrix_row(const Matrix *m, int output, float *out);
