// The paged KV pool: its memory, single tokens in, and whole blocks in and out.
#include "kv_pool.h"

#include <stdlib.h>

#include "reserve.h"

static size_t head_bytes(const KvPool *pool) {
    return element_bytes(pool->fp8) * 2 * pool->block_size * pool->head_dim;
}

bool kv_allocate(KvPool *pool, int blocks) {
    // An odd count of heads spreads one head's blocks over all the sets of a cache. The columns
    // at the end are there because attention reads values a whole tile wide.
    pool->block_stride = head_bytes(pool) * (pool->caches * pool->heads | 1);
    pool->block_stride += ROUND_UP(TILE_COLS * element_bytes(pool->fp8), CACHE_LINE);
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

// Writes `count` floats to every `stride`th element from `first`.
INLINE void write_elements(char *group, bool fp8, int first, int stride, const float *from,
                           int count) {
    for (int i = 0; !fp8 && i < count; i++) ((float *)group)[first + i * stride] = from[i];
    for (int i = 0; fp8 && i < count; i += LANES) {
        ivec codes = vec_to_fp8(vec_load_first(from + i, count - i, 0));
        for (int lane = 0; lane < MIN(LANES, count - i); lane++)
            group[first + (i + lane) * stride] = (char)codes[lane];
    }
}

void kv_write(const KvPool *pool, int slot, int cache, int head, const float *key,
              const float *value) {
    int offset = slot % pool->block_size, tokens = group_tokens(pool), token = offset % tokens;
    int dim = pool->head_dim, place = (tokens + token) * dim;
    char *group = kv_group(pool, slot / pool->block_size, offset, cache, head);
    write_elements(group, pool->fp8, token, tokens, key, dim);
    if (pool->fp8) write_elements(group, true, place, 1, value, dim);
    else memcpy((float *)group + place, value, dim * sizeof(float));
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
