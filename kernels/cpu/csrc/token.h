// What the operations know of each token of a slice.
#pragma once

#include "core.h"

#define NO_BLOCK (-1)

typedef struct {
    int id, position, entry;
    // By pool, as in the batch: the token's slot, and its sequence's table.
    int slots[POOLS];
    const int32_t *tables[POOLS];
    // With recurrent states, the block that holds its entry's state when the slice starts.
    // NO_BLOCK stands for zeros.
    int source;
} Token;
