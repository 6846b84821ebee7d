// Everything that a loaded decoder holds.
#pragma once

#include "attention.h"
#include "core.h"

// A longer step goes through all the layers a slice at a time, which keeps activations in cache.
#define SLICE_TOKENS 576

typedef struct {
    Matrix qkv, out, gate_up, down;
    float *attention_norm, *q_norm, *k_norm, *mlp_norm;
} Layer;

struct Core {
    Shape shape;
    Team *team;
    KvPool pool;
    Attention *attention;

    char *arena;  // the weights and the activations
    Matrix embedding, head;
    Layer *layers;
    float *final_norm;
    const float *rope;
    int rope_positions;

    Token tokens[SLICE_TOKENS];
    Rows residual, normed, qkv, attended, gated;  // SLICE_TOKENS rows each

    void *sampler_scratch;
    size_t sampler_bytes;
};
