// The paged KV pool: its memory, single tokens in, and whole blocks in and out.
#include "kv_pool.h"

#include <stdlib.h>

#include "reserve.h"

static size_t head_floats(const KvPool *pool) {
    return (size_t)2 * pool->block_size * pool->head_dim;
}

bool kv_allocate(KvPool *pool, int blocks) {
    // An odd count of heads spreads one head's blocks over all the sets of a cache. The columns
    // at the end are there because attention reads values a whole tile wide.
    pool->block_stride = head_floats(pool) * (pool->layers * pool->heads | 1);
    pool->block_stride += ROUND_UP(TILE_COLS, CACHE_LINE / sizeof(float));
    free(pool->data);
    pool->data = reserve_bytes(blocks * pool->block_stride * sizeof(float));
    pool->blocks = pool->data ? blocks : 0;
    return pool->data != NULL;
}

bool kv_has_blocks(const KvPool *pool, const int32_t *blocks, int count) {
    for (int i = 0; i < count; i++)
        if (blocks[i] < 0 || blocks[i] >= pool->blocks) return false;
    return true;
}

bool kv_has_heads(const KvPool *pool, int first, int count) {
    return first >= 0 && count >= 0 && count <= pool->heads - first;
}

void kv_write(const KvPool *pool, int slot, int layer, int head, const float *key,
              const float *value) {
    int offset = slot % pool->block_size, tokens = group_tokens(pool), token = offset % tokens;
    float *group = kv_group(pool, slot / pool->block_size, offset, layer, head);
    for (int d = 0; d < pool->head_dim; d++) group[d * tokens + token] = key[d];
    memcpy(group + (tokens + token) * pool->head_dim, value, pool->head_dim * sizeof(float));
}

void kv_gather(const KvPool *pool, const int32_t *blocks, int count, int first_head, int heads,
               char *packed) {
    size_t bytes = heads * head_floats(pool) * sizeof(float);
    for (int i = 0; i < count; i++)
        for (int layer = 0; layer < pool->layers; layer++, packed += bytes)
            memcpy(packed, kv_group(pool, blocks[i], 0, layer, first_head), bytes);
}

void kv_scatter(const KvPool *pool, const int32_t *blocks, int count, int first_head, int heads,
                const char *packed) {
    size_t bytes = heads * head_floats(pool) * sizeof(float);
    for (int i = 0; i < count; i++)
        for (int layer = 0; layer < pool->layers; layer++, packed += bytes)
            memcpy(kv_group(pool, blocks[i], 0, layer, first_head), packed, bytes);
}
