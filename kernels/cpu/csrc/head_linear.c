// A matmul for each head of a row, with a matrix of its own. All are one job for the threads.
#include "head_linear.h"

static size_t room_stride(const HeadLinear *op) {
    return row_stride(rounded_width(op->matrices->inputs));
}

size_t head_linear_bytes(const HeadLinear *op) {
    return (size_t)op->heads * SLICE_TOKENS * room_stride(op) * sizeof(float);
}

static Rows head_columns(Rows rows, int heads, int head, int width) {
    return (Rows){rows.data + rows.width / heads * head, rows.stride, width};
}

static void copy_rests(const void *argument, int row, int thread) {
    const HeadLinear *op = argument;
    int inputs = op->matrices->inputs, outputs = op->matrices->outputs;
    int rest = op->x.width / op->heads - inputs;
    float *x = row_at(op->x, row), *out = row_at(op->out, row);
    for (int head = 0; head < op->heads; head++, x += inputs + rest, out += outputs + rest)
        memcpy(out + outputs, x + inputs, rest * sizeof(float));
}

void head_linear_run(const Multiplier *multiplier, const HeadLinear *op, int count, float *room) {
    Matmul matmuls[op->heads];
    for (int head = 0; head < op->heads; head++, room += count * room_stride(op)) {
        const Matrix *m = &op->matrices[head];
        Rows rounded = {room, room_stride(op), rounded_width(m->inputs)};
        Rows x = head_columns(op->x, op->heads, head, m->inputs);
        Rows out = head_columns(op->out, op->heads, head, m->outputs);
        x = round_inputs(multiplier->team, m, x, count, rounded);
        matmuls[head] = (Matmul){.op = {m, x, out, false}, .count = count};
    }
    matmul_many(multiplier, matmuls, op->heads);
    if (op->x.width > op->heads * op->matrices->inputs)
        team_run(multiplier->team, copy_rests, op, count);
}
