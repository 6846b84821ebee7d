// A mixture of experts: each token goes through the few MLPs that a router picks for it.
#pragma once

#include "core.h"
#include "matmul.h"

typedef struct {
    Matrix gate_up, down;
} Mlp;

// Working memory, which serves every layer. A choice is one of a token's `per_token` experts, and
// its place is where it stands once all choices are sorted by expert.
typedef struct {
    Team *team;
    int count, per_token;
    bool normalise;
    Rows scores;            // by token
    int *experts, *places;  // by choice
    float *shares;          // by choice
    int *tokens;            // by place
    Rows gated, results;    // by place
    int *ends;              // by expert: the place after its last
    Product *products;      // by expert
} Mixture;

// For up to SLICE_TOKENS tokens at once.
Mixture mixture_create(Team *team, Arena *arena, const Shape *shape);

// in, out: [count, hidden]. `mlps` has one for each of the router's outputs.
void mixture_run(const Mixture *m, const Matrix *router, const Mlp *mlps, Rows in, int count,
                 Rows out, Destination destination);
