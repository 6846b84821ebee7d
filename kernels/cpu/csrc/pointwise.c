// The operations that treat each token alone.
#include "pointwise.h"

#include "activations.h"
#include "matrix.h"
#include "norm.h"
#include "rows.h"

void embed_token(const Embed *op, int row, const Token *token) {
    int index = token->id - op->first_token;
    float *out = row_at(op->out, row);
    if (index >= 0 && index < op->table->outputs) matrix_row(op->table, index, out);
    else memset(out, 0, op->out.width * sizeof(float));
}

void norm_token(const Norm *op, int row) {
    rms_norm(row_at(op->x, row), op->weight, op->x.width, op->eps, row_at(op->out, row));
}

void scale_token(const Scale *op, int row) {
    multiply_row(row_at(op->x, row), NULL, op->x.width, op->factor, row_at(op->out, row));
}

void gate_token(const Gate *op, int row) {
    float *x = row_at(op->x, row), *gates = row_at(op->gate, row), *out = row_at(op->out, row);
    for (int i = 0, left = op->x.width; left > 0; i += LANES, left -= LANES) {
        vec gate = op->gate.width == 1 ? vec_splat(*gates) : vec_load_first(gates + i, left, 0);
        gate = op->gelu ? vec_gelu(gate) : vec_sigmoid(gate);
        vec_store_first(out + i, vec_load_first(x + i, left, 0) * gate, left);
    }
}

void add_token(const Add *op, int row) {
    float *x = row_at(op->x, row), *out = row_at(op->out, row);
    for (int i = 0, left = op->x.width; left > 0; i += LANES, left -= LANES) {
        vec sum = vec_load_first(out + i, left, 0) + vec_load_first(x + i, left, 0);
        vec_store_first(out + i, sum, left);
    }
}

// Every rank has as many heads, so the mean of the ranks' means is that of all heads. That holds
// too where several ranks have copies of one KV head.
void mean_squares_token(const MeanSquares *op, int row) {
    float *q = row_at(op->qkv, row), *sums = row_at(op->sums, row);
    sums[0] = sum_squares(q, op->q_width) / op->q_width;
    sums[1] = sum_squares(q + op->q_width, op->k_width) / op->k_width;
    sums[2] = 1;
}

void norm_qk_token(const NormQk *op, int row) {
    float *q = row_at(op->qkv, row), *k = q + op->q_width, *sums = row_at(op->sums, row);
    multiply_row(q, op->q_norm, op->q_width, 1 / sqrtf(sums[0] / sums[2] + op->eps), q);
    multiply_row(k, op->k_norm, op->k_width, 1 / sqrtf(sums[1] / sums[2] + op->eps), k);
}

void cap_logits(float *logits, int count, float cap) {
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        vec x = vec_load_first(logits + i, left, 0);
        vec_store_first(logits + i, vec_tanh(x / cap) * cap, left);
    }
}
