// The paged KV pool: its memory, single tokens in, and whole blocks in and out.
#include "kv_pool.h"

#include <stdlib.h>

#include "reserve.h"

static size_t head_bytes(const KvPool *pool) {
    return element_bytes(pool->type) * 2 * pool->block_size * pool->head_dim;
}

bool kv_allocate(KvPool *pool, int blocks) {
    // An odd count of heads spreads one head's blocks over all the sets of a cache. The columns
    // at the end are there because attention reads values a whole tile wide.
    pool->block_stride = head_bytes(pool) * (pool->caches * pool->heads | 1);
    pool->block_stride += ROUND_UP(TILE_COLS * sizeof(float), CACHE_LINE);
    free(pool->data);
    pool->data = reserve_bytes(blocks * pool->block_stride);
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

INLINE uvec encode(ElementType type, const float *from, int count) {
    vec x = vec_load_first(from, count, 0);
    if (type == FLOAT32) return (uvec)x;
    return type == FLOAT8 ? vec_to_fp8(x) : type == FLOAT16 ? vec_to_half(x) : vec_to_bfloat16(x);
}

INLINE void put(ElementType type, char *group, size_t place, uint32_t code) {
    if (element_bytes(type) == 1) ((uint8_t *)group)[place] = (uint8_t)code;
    else if (element_bytes(type) == 2) ((uint16_t *)group)[place] = (uint16_t)code;
    else ((uint32_t *)group)[place] = code;
}

INLINE void write_token(ElementType type, char *group, int tokens, int token, int dim,
                        const float *key, const float *value) {
    for (int d = 0; d < dim; d += LANES) {
        uvec keys = encode(type, key + d, dim - d), values = encode(type, value + d, dim - d);
        for (int i = 0; i < MIN(LANES, dim - d); i++) {
            put(type, group, key_place(type, tokens, token, d + i), keys[i]);
            put(type, group, value_place(type, tokens, dim, token, d + i), values[i]);
        }
    }
}

void kv_write(const KvPool *pool, int slot, int cache, int head, const float *key,
              const float *value) {
    int offset = slot % pool->block_size, tokens = group_tokens(pool);
    char *group = kv_group(pool, slot / pool->block_size, offset, cache, head);
#define WRITE(type) write_token(type, group, tokens, offset % tokens, pool->head_dim, key, value)
    FOR_POOL_TYPE(pool->type, WRITE);
}

void kv_gather(const KvPool *pool, const int32_t *blocks, int count, int first_head, int heads,
               char *packed) {
    size_t bytes = heads * head_bytes(pool);
    for (int i = 0; i < count; i++)
        for (int cache = 0; cache < pool->caches; cache++, packed += bytes)
            memcpy(packed, kv_group(pool, blocks[i], 0, cache, first_head), bytes);
}

void kv_scatter(const KvPool *pool, const int32_t *blocks, int count, int first_head, int heads,
                const char *packed) {
    size_t bytes = heads * head_bytes(pool);
    for (int i = 0; i < count; i++)
        for (int cache = 0; cache < pool->caches; cache++, packed += bytes)
            memcpy(kv_group(pool, blocks[i], 0, cache, first_head), packed, bytes);
}
