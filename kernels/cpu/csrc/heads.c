// Prepares one token's heads for attention: their norms, RoPE, and the write to a cache.
#include "heads.h"

#include "norm.h"
#include "rows.h"

static void rotate(float *head, Rope rope, int position) {
    const int half = rope.width / 2;
    const float *angles = rope.table + (size_t)position * rope.width;
    for (int i = 0; i < half; i += LANES) {
        int left = half - i;
        vec a = vec_load_first(head + i, left, 0), b = vec_load_first(head + half + i, left, 0);
        vec c = vec_load_first(angles + i, left, 0), s = vec_load_first(angles + half + i, left, 0);
        vec_store_first(head + i, a * c - b * s, left);
        vec_store_first(head + half + i, b * c + a * s, left);
    }
}

static void rotate_interleaved(float *head, Rope rope, int position) {
    const int half = rope.width / 2;
    const float *angles = rope.table + (size_t)position * rope.width;
    for (int i = 0; i < half; i++, head += 2) {
        float a = head[0], b = head[1], c = angles[i], s = angles[half + i];
        head[0] = a * c - b * s;
        head[1] = b * c + a * s;
    }
}

static void norm_and_rotate(float *head, int dim, const float *norm, float eps, Rope rope,
                            int position) {
    if (norm) rms_norm(head, norm, dim, eps, head);
    rotate(head, rope, position);
}

static void divide(float *x, int count, float scale) {
    for (int i = 0; scale != 1 && i < count; i += LANES)
        vec_store_first(x + i, vec_load_first(x + i, count - i, 0) / scale, count - i);
}

void write_token_kv(const WriteKv *op, int row, const Token *token, const KvPool *pools) {
    const KvPool *pool = &pools[op->pool];
    const int dim = pool->head_dim, heads = pool->blocks.heads;
    const int query_heads = op->qkv.width / dim - (op->keys_as_values ? 1 : 2) * heads;
    float *head = row_at(op->qkv, row), copy[dim];
    for (int h = 0; h < query_heads; h++, head += dim)
        norm_and_rotate(head, dim, op->q_norm, op->eps, op->rope, token->position);
    for (int h = 0; h < heads; h++, head += dim) {
        float *value = op->keys_as_values ? memcpy(copy, head, sizeof copy) : head + heads * dim;
        if (op->v_norm) rms_norm(value, NULL, dim, op->eps, value);
        norm_and_rotate(head, dim, op->k_norm, op->eps, op->rope, token->position);
        divide(head, dim, op->key_scale);
        divide(value, dim, op->value_scale);
        kv_write(pool, token->slots[op->pool], op->cache, h, head, value);
    }
}

void rotate_token_queries(const RotateQueries *op, int row, const Token *token) {
    for (int column = 0; column < op->queries.width; column += op->head_dim)
        norm_and_rotate(row_at(op->queries, row) + column, op->head_dim, op->q_norm, op->eps,
                        op->rope, token->position);
}

void write_token_latent(const WriteLatent *op, int row, const Token *token, const KvPool *pool) {
    const int dim = pool->head_dim, rank = pool->latent_rank;
    void (*rotate_tail)(float *, Rope, int) = op->interleaved ? rotate_interleaved : rotate;
    for (int column = rank; column < op->queries.width; column += dim)
        rotate_tail(row_at(op->queries, row) + column, op->rope, token->position);
    float *key = row_at(op->latent, row);
    rms_norm(key, op->norm, rank, op->eps, key);
    rotate_tail(key + rank, op->rope, token->position);
    divide(key, dim, op->key_scale);
    kv_write_latent(pool, token->slots[PAGED], op->cache, key);
}
