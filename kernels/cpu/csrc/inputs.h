// A matmul's inputs, rounded to the type that its dot products take. Each row is rounded alone.
#pragma once

#include "matrix.h"

// In int8, INT8_GROUP inputs share a scale. `input_place` gives their order.
typedef struct {
    uint32_t words[INT8_GROUP / 4];
    float scale;
    int32_t start;  // what their sum starts from, to cancel the weights' INT8_OFFSET
} Int8Group;

// How many floats' room a row of `inputs` takes in either type.
INLINE int rounded_width(int inputs) { return ROUND_UP(inputs, INT8_GROUP) / 2; }

// The first `count` rows of x as the matrix takes them: x itself, or `room` filled from it.
Rows round_inputs(Team *team, const Matrix *m, Rows x, int count, Rows room);
