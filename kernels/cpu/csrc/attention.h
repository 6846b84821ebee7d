// Causal attention over the paged pool, shared out among threads.
#pragma once

#include "kv_pool.h"
#include "matmul.h"

typedef struct {
    int id, position, slot;
    const int32_t *table;  // its sequence's blocks
} Token;

typedef struct Attention Attention;

// Working memory for a slice of tokens with up to `query_heads` heads. Gives NULL without memory.
Attention *attention_create(Team *team, const KvPool *pool, int query_heads);
void attention_destroy(Attention *attention);

void attention_run(Attention *attention, const Attend *op, const Token *tokens, int count);
