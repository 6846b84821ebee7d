// A matmul's inputs, in the order and the type that its matrix takes. Each row is rounded alone.
#pragma once

#include "matrix.h"
#include "rows.h"

// In int8, INT8_GROUP inputs share a scale. `input_place` gives their order.
typedef struct {
    uint32_t words[INT8_GROUP / 4];
    float scale;
    int32_t start;  // what their sum starts from, to cancel the weights' INT8_OFFSET
} Int8Group;

// For a matrix in 4 bits, a block of inputs shares a scale, and lies within one group of weights.
typedef struct {
    float scale;
    int16_t negated_sums[2];  // of the first two of every four values, and of the other two
    int8_t values[];
} Int8Block;

#define LARGEST_BLOCK 32

INLINE int block_inputs(const Matrix *m) { return MIN(m->group & -m->group, LARGEST_BLOCK); }

INLINE size_t block_bytes(int inputs) { return sizeof(Int8Block) + inputs; }

// How many floats' room a row of `inputs` takes at most, whatever the matrix.
INLINE int rounded_width(int inputs) { return ROUND_UP(inputs, INT8_GROUP); }

// Of the rows that are made for this matrix.
INLINE size_t rounded_stride(const Matrix *m) {
    return row_stride(rounded_width(m->inputs) / (m->type == FLOAT32 ? 1 : 2));
}

// The first `count` rows of x as the matrix takes them: x itself, or `room` filled from it.
Rows round_inputs(Team *team, const Matrix *m, Rows x, int count, Rows room);

// As `round_inputs`, of the rows of x that `picks` names. Only for a matrix that needs `room`.
Rows round_picked_inputs(Team *team, const Matrix *m, Rows x, const int *picks, int count,
                         Rows room);
