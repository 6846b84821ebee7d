// Causal attention over the paged pool, shared out among threads.
#pragma once

#include "kv_pool.h"
#include "matmul.h"

typedef struct {
    int id, position, slot;
    const int32_t *table;  // its sequence's blocks
} Token;

typedef struct Attention Attention;

// Plans and scratch memory for up to `max_tokens` tokens at once. A query sees the last `window`
// keys, its own included, or all if that is 0. Gives NULL without memory.
Attention *attention_create(Team *team, const KvPool *pool, int heads, int window, int max_tokens);
void attention_destroy(Attention *attention);

// Divides the work for these tokens, which must outlive the plan. It serves every layer.
void attention_plan(Attention *attention, const Token *tokens, int count);

// queries, out: [count, heads * head_dim]. Queries are scaled so that scores are powers of two.
void attention_run(Attention *attention, int layer, Rows queries, Rows out);
