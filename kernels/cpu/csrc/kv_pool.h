// The paged KV pool, in float32 or float8 e4m3.
//
// A block is [caches, KV heads, groups], and a group is up to GROUP_KEYS tokens: their keys as
// [head_dim, tokens], then their values as [tokens, head_dim]. So scores are computed with a key
// in each lane, and outputs with a dimension in each, and neither is summed across lanes.
#pragma once

#include "narrow.h"

#define GROUP_KEYS 16

typedef struct {
    int caches, heads, head_dim, block_size;
    bool fp8;
    int blocks;
    size_t block_stride;  // bytes
    char *data;
} KvPool;

INLINE size_t element_bytes(bool fp8) { return fp8 ? 1 : sizeof(float); }

INLINE int group_tokens(const KvPool *pool) { return MIN(pool->block_size, GROUP_KEYS); }

// The group that holds a block's token `offset`.
INLINE char *kv_group(const KvPool *pool, int block, int offset, int cache, int head) {
    size_t token = ((size_t)cache * pool->heads + head) * pool->block_size;
    token += offset / GROUP_KEYS * GROUP_KEYS;
    size_t token_bytes = 2 * pool->head_dim * element_bytes(pool->fp8);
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
