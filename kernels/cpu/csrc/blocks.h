// The memory of a pool, whatever its blocks hold, and their copies in and out.
//
// A block is [caches, heads], and each head of a cache is contiguous.
#pragma once

#include "simd.h"

typedef struct {
    int caches, heads;
    size_t head_bytes;
    int count;
    size_t stride;  // bytes
    char *data;
} Blocks;

INLINE char *block_head(const Blocks *b, int block, int cache, int head) {
    return b->data + block * b->stride + ((size_t)cache * b->heads + head) * b->head_bytes;
}

bool blocks_allocate(Blocks *b, int count);
bool has_blocks(const Blocks *b, const int32_t *blocks, int count);
bool has_heads(const Blocks *b, int first, int count);

// packed: [count, caches, heads, head_bytes], with any alignment.
void blocks_gather(const Blocks *b, const int32_t *blocks, int count, int first_head, int heads,
                   char *packed);
void blocks_scatter(const Blocks *b, const int32_t *blocks, int count, int first_head, int heads,
                    const char *packed);
