// Causal attention over a pool, shared out among threads.
#pragma once

#include "kv_pool.h"
#include "team.h"
#include "token.h"

typedef struct Attention Attention;

INLINE int window_of(const Attend *op) { return op->window ? op->window : INT32_MAX; }

// Working memory for a slice of tokens with up to `query_heads` heads. Gives NULL without memory.
Attention *attention_create(Team *team, const KvPool *pool, int query_heads);
void attention_destroy(Attention *attention);

void attention_run(Attention *attention, const Attend *op, const Token *tokens, int count);
