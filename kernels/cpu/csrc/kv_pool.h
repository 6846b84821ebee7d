// A pool of keys and values, in 32, 16 or 8 bits.
//
// A block is [caches, KV heads, groups], and a group is up to GROUP_KEYS tokens: their keys as
// [head_dim, tokens], then their values as [tokens, head_dim]. So scores are computed with a key
// in each lane, and outputs with a dimension in each, and neither is summed across lanes.
// In BFLOAT16_DOT a lane holds two terms of such a sum: keys are [head_dim / 2, tokens, 2], and
// values [tokens / 2, head_dim, 2].
//
// A latent cache has no groups, and is [tokens, head_dim] in every type.
#pragma once

#include "blocks.h"
#include "dot.h"

#define GROUP_KEYS 16

typedef struct {
    Blocks blocks;
    int head_dim, block_size, latent_rank;
    ElementType type;
} KvPool;

// Calls `run` with the type as a constant, so that each has loops of its own.
#define FOR_POOL_TYPE(type, run)                                            \
    (HAS_BFLOAT16_DOT && (type) == BFLOAT16_DOT ? run(BFLOAT16_DOT)         \
     : (type) == FLOAT32                        ? run(FLOAT32)              \
     : (type) == FLOAT8                         ? run(FLOAT8)               \
     : (type) == FLOAT16                        ? run(FLOAT16)              \
                                                : run(BFLOAT16))

// Vector `index` from `from`, to be multiplied by `kv_unit`.
INLINE vec kv_load(ElementType type, const char *from, int index) {
    if (type == FLOAT8) return vec_load_fp8(from, index);
    if (type == FLOAT16) return vec_load_half(from + index * sizeof(hvec));
    if (type == BFLOAT16) return vec_load_bfloat16(from + index * sizeof(hvec));
    return vec_load(from + index * sizeof(vec));
}

INLINE float kv_unit(ElementType type) { return type == FLOAT8 ? FP8_UNIT : 1; }

INLINE int value_dim(const KvPool *pool) {
    return pool->latent_rank ? pool->latent_rank : pool->head_dim;
}

INLINE int group_tokens(const KvPool *pool) { return MIN(pool->block_size, GROUP_KEYS); }

// Which element of a group of `tokens` tokens is dimension d of a token's key, or of its value.
INLINE size_t key_place(ElementType type, int tokens, int token, int d) {
    return type == BFLOAT16_DOT ? (d / 2 * tokens + token) * 2 + d % 2 : d * tokens + token;
}

INLINE size_t value_place(ElementType type, int tokens, int head_dim, int token, int d) {
    if (type != BFLOAT16_DOT || tokens == 1) return (tokens + token) * head_dim + d;
    return (tokens + token / 2 * 2) * head_dim + d * 2 + token % 2;
}

// The group that holds a block's token `offset`.
INLINE char *kv_group(const KvPool *pool, int block, int offset, int cache, int head) {
    size_t token_bytes = 2 * pool->head_dim * element_bytes(pool->type);
    char *start = block_head(&pool->blocks, block, cache, head);
    return start + ROUND_DOWN(offset, GROUP_KEYS) * token_bytes;
}

INLINE char *latent_key(const KvPool *pool, int block, int offset, int cache) {
    size_t token_bytes = pool->head_dim * element_bytes(pool->type);
    return block_head(&pool->blocks, block, cache, 0) + offset * token_bytes;
}

KvPool kv_pool(const PoolShape *shape);

// key, value: [head_dim].
void kv_write(const KvPool *pool, int slot, int cache, int head, const float *key,
              const float *value);
void kv_write_latent(const KvPool *pool, int slot, int cache, const float *key);
