// The paged KV pool, in 32, 16 or 8 bits.
//
// A block is [caches, KV heads, groups], and a group is up to GROUP_KEYS tokens: their keys as
// [head_dim, tokens], then their values as [tokens, head_dim]. So scores are computed with a key
// in each lane, and outputs with a dimension in each, and neither is summed across lanes.
// In BFLOAT16_DOT a lane holds two terms of such a sum: keys are [head_dim / 2, tokens, 2], and
// values [tokens / 2, head_dim, 2].
#pragma once

#include "dot.h"

#define GROUP_KEYS 16

typedef struct {
    int caches, heads, head_dim, block_size;
    ElementType type;
    int blocks;
    size_t block_stride;  // bytes
    char *data;
} KvPool;

// Calls `run` with the type as a constant, so that each has loops of its own.
#define FOR_POOL_TYPE(type, run)                                            \
    (HAS_BFLOAT16_DOT && (type) == BFLOAT16_DOT ? run(BFLOAT16_DOT)         \
     : (type) == FLOAT32                        ? run(FLOAT32)              \
     : (type) == FLOAT8                         ? run(FLOAT8)               \
     : (type) == FLOAT16                        ? run(FLOAT16)              \
                                                : run(BFLOAT16))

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
    size_t token = ((size_t)cache * pool->heads + head) * pool->block_size;
    token += offset / GROUP_KEYS * GROUP_KEYS;
    size_t token_bytes = 2 * pool->head_dim * element_bytes(pool->type);
    return pool->data + block * pool->block_stride + token * token_bytes;
}

bool kv_allocate(KvPool *pool, int blocks);
bool kv_has_blocks(const KvPool *pool, const int32_t *blocks, int count);
bool kv_has_heads(const KvPool *pool, int first, int count);

// key, value: [head_dim].
void kv_write(const KvPool *pool, int slot, int cache, int head, const float *key,
              const float *value);

// packed: [count, caches, heads, 2 * block_size * head_dim] elements, with any alignment.
void kv_gather(const KvPool *pool, const int32_t *blocks, int count, int first_head, int heads,
               char *packed);
void kv_scatter(const KvPool *pool, const int32_t *blocks, int count, int first_head, int heads,
                const char *packed);
