// Products of float32 rows with a packed matrix.
#pragma once

#include "matrix.h"

// Rows of floats, `stride` apart.
typedef struct {
    float *data;
    size_t stride;
} Rows;

INLINE float *row_at(Rows rows, int index) { return rows.data + index * rows.stride; }

typedef enum { OVERWRITE, ACCUMULATE } Destination;

// in: [count, inputs]. out: [count, outputs]. A gated matrix gives silu(gate) * value.
void matmul(Team *team, const Matrix *m, Rows in, int count, Rows out, Destination destination);
