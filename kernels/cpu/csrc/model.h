// Everything that a loaded decoder holds.
#pragma once

#include "attention.h"
#include "core.h"
#include "experts.h"

typedef struct {
    Matrix qkv, out;
    Matrix router;  // has no outputs in a dense layer
    Mlp *mlps;      // one, or one for each expert
    float *attention_norm, *q_norm, *k_norm, *mlp_norm;
} Layer;

// How far a step has come. Its tokens go through all the layers a slice at a time.
typedef struct {
    Batch batch;
    float *hidden;  // where the next kept token's state goes
    int next_token, next_entry, next_kept;
    int count;                     // tokens in the slice
    int keep[SLICE_TOKENS], kept;  // ascending places among them
    int stage;                     // the slice's next; 0 between slices
} Step;

struct Core {
    Shape shape;
    Team *team;
    KvPool pool;
    Attention *attention;
    Mixture mixture;

    Arena arena;  // the weights and the activations
    Matrix embedding, head;
    Layer *layers;
    float *final_norm;
    const float *rope;
    int rope_positions;

    Step step;
    Token tokens[SLICE_TOKENS];
    Rows residual, normed, qkv, attended, gated;  // SLICE_TOKENS rows each
    Rows partial;  // this rank's share of what a stage adds to the residual, if there are others

    void *sampler_scratch;
    size_t sampler_bytes;
};
