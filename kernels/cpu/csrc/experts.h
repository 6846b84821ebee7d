// A mixture of experts: each token goes through the few MLPs that a router picks for it.
#pragma once

#include "matmul.h"

typedef struct {
    int experts, per_token, width, hidden;
} MixtureSize;

// Working memory. A choice is one of a token's `per_token` experts, and its place is where it
// stands once all choices are sorted by expert.
typedef struct {
    const Multiplier *multiplier;
    int *places;          // by choice
    int *tokens;          // by place
    Rows gated, results;  // by place
    int *ends;            // by expert: the place after its last
    Matmul *matmuls;      // by expert
    Rows rounded;  // room for `round_inputs`
} Mixture;

// The least size that covers both `size` and `op`.
MixtureSize mixture_size_with(MixtureSize size, const MixExperts *op);
Mixture mixture_create(const Multiplier *multiplier, Arena *arena, MixtureSize size);

void route_token(const Route *op, int row);
void mixture_run(const Mixture *m, const MixExperts *op, int count);
