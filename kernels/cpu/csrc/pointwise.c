// The operations that treat each token alone.
#include "pointwise.h"

#include <math.h>

static void rms_norm(const float *in, const float *weight, int size, float eps, float *out) {
    vec squares = vec_splat(0);
    for (int i = 0; i < size; i += LANES) {
        vec x = vec_load_first(in + i, size - i, 0);
        squares = vec_fma(x, x, squares);
    }
    float scale = 1 / sqrtf(vec_total(squares) / size + eps);
    for (int i = 0; i < size; i += LANES) {
        vec x = vec_load_first(in + i, size - i, 0) * scale;
        vec_store_first(out + i, x * vec_load_first(weight + i, size - i, 0), size - i);
    }
}

// angles: `half` cosines, then their sines.
static void rotate(float *head, const float *angles, int half) {
    for (int i = 0; i < half; i += LANES) {
        int left = half - i;
        vec a = vec_load_first(head + i, left, 0), b = vec_load_first(head + half + i, left, 0);
        vec c = vec_load_first(angles + i, left, 0), s = vec_load_first(angles + half + i, left, 0);
        vec_store_first(head + i, a * c - b * s, left);
        vec_store_first(head + half + i, b * c + a * s, left);
    }
}

void embed_token(const Embed *op, int row, const Token *token) {
    int index = token->id - op->first_token;
    float *out = row_at(op->out, row);
    if (index >= 0 && index < op->table->outputs) matrix_row(op->table, index, out);
    else memset(out, 0, op->out.width * sizeof(float));
}

void norm_token(const Norm *op, int row) {
    rms_norm(row_at(op->x, row), op->weight, op->x.width, op->eps, row_at(op->out, row));
}

void add_token(const Add *op, int row) {
    float *x = row_at(op->x, row), *out = row_at(op->out, row);
    for (int i = 0, left = op->x.width; left > 0; i += LANES, left -= LANES) {
        vec sum = vec_load_first(out + i, left, 0) + vec_load_first(x + i, left, 0);
        vec_store_first(out + i, sum, left);
    }
}

void write_token_kv(const WriteKv *op, int row, const Token *token, const KvPool *pool) {
    int dim = pool->head_dim, query_heads = op->qkv.width / dim - 2 * pool->heads;
    const float *angles = op->rope + (size_t)token->position * dim;
    float *head = row_at(op->qkv, row);
    for (int h = 0; h < query_heads; h++, head += dim) {
        if (op->q_norm) rms_norm(head, op->q_norm, dim, op->eps, head);
        rotate(head, angles, dim / 2);
    }
    for (int h = 0; h < pool->heads; h++, head += dim) {
        if (op->k_norm) rms_norm(head, op->k_norm, dim, op->eps, head);
        rotate(head, angles, dim / 2);
        kv_write(pool, token->slot, op->cache, h, head, head + pool->heads * dim);
    }
}
