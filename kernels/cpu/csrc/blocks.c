// The memory of a pool, whatever its blocks hold, and their copies in and out.
#include "blocks.h"

#include <stdlib.h>

#include "reserve.h"

bool blocks_allocate(Blocks *b, int count) {
    // An odd count of heads spreads one head's blocks over all the sets of a cache. The columns
    // at the end are there because attention reads values a whole tile wide.
    b->stride = b->head_bytes * (b->caches * b->heads | 1);
    b->stride += ROUND_UP(TILE_COLS * sizeof(float), CACHE_LINE);
    free(b->data);
    b->data = reserve_bytes(count * b->stride);
    b->count = b->data ? count : 0;
    return b->data != NULL;
}

bool has_blocks(const Blocks *b, const int32_t *blocks, int count) {
    for (int i = 0; i < count; i++)
        if (blocks[i] < 0 || blocks[i] >= b->count) return false;
    return true;
}

bool has_heads(const Blocks *b, int first, int count) {
    return first >= 0 && count >= 0 && count <= b->heads - first;
}

void blocks_gather(const Blocks *b, const int32_t *blocks, int count, int first_head, int heads,
                   char *packed) {
    size_t bytes = heads * b->head_bytes;
    for (int i = 0; i < count; i++)
        for (int cache = 0; cache < b->caches; cache++, packed += bytes)
            memcpy(packed, block_head(b, blocks[i], cache, first_head), bytes);
}

void blocks_scatter(const Blocks *b, const int32_t *blocks, int count, int first_head, int heads,
                    const char *packed) {
    size_t bytes = heads * b->head_bytes;
    for (int i = 0; i < count; i++)
        for (int cache = 0; cache < b->caches; cache++, packed += bytes)
            memcpy(block_head(b, blocks[i], cache, first_head), packed, bytes);
}
