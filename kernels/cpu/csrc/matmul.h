// Matmuls of rows with a packed matrix.
#pragma once

#include "inputs.h"
#include "rows.h"

// The threads that run matmuls, and their working memory.
typedef struct {
    Team *team;
    struct Scratch *scratch;  // one for each thread
} Multiplier;

Multiplier multiplier_create(Team *team, Arena *arena);

typedef struct {
    Linear op;  // its x is from `round_inputs`. A gated matrix joins its halves by its GLU.
    int count;
    const int *picks;  // which rows of x to take; NULL: the first `count`
    int first_task, row_blocks, column_blocks;  // filled in by `matmul_many`
} Matmul;

// Runs independent matmuls as one job.
void matmul_many(const Multiplier *multiplier, Matmul *matmuls, int count);

// Of the first `count` rows, in float32. `room` is for `round_inputs`.
void matmul(const Multiplier *multiplier, Linear op, int count, Rows room);
