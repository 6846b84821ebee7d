// The gated delta rule, over a pool of recurrent states.
//
// A key head's state is its value heads' matrices, then its convolution's last inputs as
// [taps - 1, q and k and v]. A matrix is [key_dim, value_dim], stored as bands of BAND_COLS
// columns, the last of which may be narrower. None of that depends on the processor.
#pragma once

#include "blocks.h"
#include "team.h"
#include "token.h"

#define BAND_COLS 32

typedef struct {
    Blocks blocks;
    StateShape shape;
} StatePool;

StatePool state_pool(const StateShape *shape);

void delta_run(Team *team, const StatePool *pool, const DeltaRule *op, const Token *tokens,
               int count);
