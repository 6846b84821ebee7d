// Unfolds a latent cache, which stores each key once, into the groups that attention reads.
#include "latent.h"

typedef uint32_t quad __attribute__((vector_size(16)));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (quad){__VA_ARGS__})
#endif

// From GROUP_KEYS rows of 32-bit words to [words, GROUP_KEYS], four by four.
static void transpose(const char *const *rows, int words, char *out) {
    int w = 0;
    for (; w + 4 <= words; w += 4) {
        UNROLL for (int t = 0; t < GROUP_KEYS; t += 4) {
            quad in[4];
            UNROLL for (int i = 0; i < 4; i++) memcpy(&in[i], rows[t + i] + w * 4, sizeof(quad));
            quad a = PICK(in[0], in[1], 0, 4, 1, 5), b = PICK(in[2], in[3], 0, 4, 1, 5);
            quad c = PICK(in[0], in[1], 2, 6, 3, 7), d = PICK(in[2], in[3], 2, 6, 3, 7);
            quad columns[] = {PICK(a, b, 0, 1, 4, 5), PICK(a, b, 2, 3, 6, 7),
                              PICK(c, d, 0, 1, 4, 5), PICK(c, d, 2, 3, 6, 7)};
            UNROLL for (int i = 0; i < 4; i++)
                memcpy(out + ((w + i) * GROUP_KEYS + t) * 4, &columns[i], sizeof(quad));
        }
    }
    for (; w < words; w++)
        for (int t = 0; t < GROUP_KEYS; t++)
            memcpy(out + (w * GROUP_KEYS + t) * 4, rows[t] + w * 4, 4);
}

// Here and below, a row's last vector may run into the next row, which is written after it.
INLINE void unfold_widened(const char *const *keys, int dim, char *group, ElementType type) {
    const char *rows[GROUP_KEYS];
    for (int t = 0; t < GROUP_KEYS; t++) {
        float *value = (float *)group + (GROUP_KEYS + t) * dim;
        for (int i = 0; i < CEIL_DIV(dim, LANES); i++)
            vec_store(value + i * LANES, kv_load(type, keys[t], i) * kv_unit(type));
        rows[t] = (const char *)value;
    }
    transpose(rows, dim, group);
}

static void unfold_pairs(const char *const *keys, int dim, char *group) {
    for (int t = 0; t < GROUP_KEYS; t += 2) {
        float *pairs = (float *)group + (GROUP_KEYS + t) / 2 * dim;
        for (int d = 0; d < dim; d += LANES) {
            uvec even = (uvec)vec_load_bfloat16(keys[t] + 2 * d);
            uvec odd = (uvec)vec_load_bfloat16(keys[t + 1] + 2 * d);
            vec_store(pairs + d, (vec)(even >> 16 | odd));
        }
    }
    transpose(keys, dim / 2, group);
}

void latent_unfold(const KvPool *pool, const char *const *keys, char *group) {
#define UNFOLD(type)                                                    \
    (type == BFLOAT16_DOT ? unfold_pairs(keys, pool->head_dim, group) \
                          : unfold_widened(keys, pool->head_dim, group, type))
    FOR_POOL_TYPE(pool->type, UNFOLD);
}
