// Products of float32 rows with a packed matrix.
#pragma once

#include "matrix.h"
#include "rows.h"

typedef enum { OVERWRITE, ACCUMULATE } Destination;

// in: [count, inputs]. out: [count, outputs]. A gated matrix gives silu(gate) * value.
void matmul(Team *team, const Matrix *m, Rows in, int count, Rows out, Destination destination);

typedef struct {
    const Matrix *matrix;
    Rows in;
    const int *picks;  // which rows of `in` to take; NULL: the first `count`
    int count;
    Rows out;
    Destination destination;
    int first_task, row_blocks, column_blocks;  // filled in by `matmul_many`
} Product;

// Runs independent products as one job.
void matmul_many(Team *team, Product *products, int count);
