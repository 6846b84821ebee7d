// Matmuls of float32 rows with a packed matrix.
#pragma once

#include "matrix.h"
#include "rows.h"

// Of the first `count` rows. A gated matrix gives silu(gate) * value.
void matmul(Team *team, const Linear *op, int count);

typedef struct {
    Linear op;
    int count;
    const int *picks;  // which rows of x to take; NULL: the first `count`
    int first_task, row_blocks, column_blocks;  // filled in by `matmul_many`
} Matmul;

// Runs independent matmuls as one job.
void matmul_many(Team *team, Matmul *matmuls, int count);
