// Prepares one token's heads for attention: their norms, RoPE, and the write to a cache.
#pragma once

#include "kv_pool.h"
#include "token.h"

// pools: [POOLS].
void write_token_kv(const WriteKv *op, int row, const Token *token, const KvPool *pools);
void rotate_token_queries(const RotateQueries *op, int row, const Token *token);
void write_token_latent(const WriteLatent *op, int row, const Token *token, const KvPool *pool);
