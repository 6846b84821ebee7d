// Everything that a core holds.
#pragma once

#include "attention.h"
#include "core.h"
#include "delta.h"
#include "experts.h"

// How far a step has come. Its tokens go through the whole program a slice at a time.
typedef struct {
    Batch batch;
    float *result;  // where the next kept token's row goes
    int next_token, next_entry, next_kept;
    int count;                     // tokens in the slice
    int keep[SLICE_TOKENS], kept;  // ascending places among them
    int next_op;
} Step;

struct Core {
    Team *team;
    KvPool kv[POOLS];
    StatePool states;
    Blocks *blocks[POOLS];  // of those that are in use, or NULL
    Arena arena;  // the weights and the activations

    Multiplier multiplier;
    int most_inputs;  // of any matrix
    Rows rounded;     // room for `round_inputs`
    float *head_room;  // for `head_linear_run`

    Program program;
    int widest_window;  // of its attention over the bounded pool
    Attention *attention[POOLS];
    Mixture mixture;

    Step step;
    Token tokens[SLICE_TOKENS];

    void *sampler_scratch;
    size_t sampler_bytes;
};

INLINE bool has_states(const Core *core) { return core->blocks[BOUNDED] == &core->states.blocks; }
