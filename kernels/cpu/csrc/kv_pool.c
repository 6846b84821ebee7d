// A pool of keys and values: its size, and the write of one token.
#include "kv_pool.h"

KvPool kv_pool(const PoolShape *s) {
    size_t token_bytes = element_bytes(s->type) * (s->latent_rank ? 1 : 2) * s->head_dim;
    Blocks blocks = {s->caches, s->kv_heads, .head_bytes = token_bytes * s->block_size};
    return (KvPool){blocks, s->head_dim, s->block_size, s->latent_rank, s->type};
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

INLINE void write_key(ElementType type, char *to, int dim, const float *key) {
    for (int d = 0; d < dim; d += LANES) {
        uvec codes = encode(type, key + d, dim - d);
        for (int i = 0; i < MIN(LANES, dim - d); i++) put(type, to, d + i, codes[i]);
    }
}

void kv_write_latent(const KvPool *pool, int slot, int cache, const float *key) {
    char *to = latent_key(pool, slot / pool->block_size, slot % pool->block_size, cache);
#define WRITE_KEY(type) write_key(type, to, pool->head_dim, key)
    FOR_POOL_TYPE(pool->type, WRITE_KEY);
}
