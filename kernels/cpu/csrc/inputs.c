// Puts a matmul's inputs in order, and rounds them to bfloat16 or scales and rounds them to int8.
#include "inputs.h"

#define TASK_ROWS 4
#define QUARTER (INT8_GROUP / 4)
#define QUARTER_VECS (QUARTER / LANES)

// Inputs 2i, 2i + 1, 2i + 16 and 2i + 17 of each 32 meet weights of up to 255 in one 16-bit sum, so
// their positive values may add up to 128, and so may their negative ones. Rounding adds up to 2.
#define LARGEST_SUM 126
#define LEAST_SUM_BITS (27u << 23)  // 2^-100, which keeps a group of zeros from dividing by zero

static void round_row(const float *x, int count, float *out) {
    for (int i = 0; i < count; i += 2 * LANES)
        store_bfloat16(out + i / 2, vec_load_first(x + i, count - i, 0),
                       vec_load_first(x + i + LANES, count - i - LANES, 0));
}

INLINE vec add_neighbours(vec x) {
    typedef uint64_t pair_vec __attribute__((vector_size(sizeof(vec))));
    return x + (vec)((pair_vec)x >> 32 | (pair_vec)x << 32);
}

// The bits of the larger of the positive and the negative part of each such sum, doubled.
INLINE uvec doubled_sums(vec a, vec b) {
    return (uvec)(add_neighbours(vec_abs(a) + vec_abs(b)) + vec_abs(add_neighbours(a + b)));
}

INLINE void quantize_group(const float *from, int count, Int8Group *out) {
    vec x[4][QUARTER_VECS];
    uint32_t sums[2][QUARTER], largest = LEAST_SUM_BITS;  // as bits, a NaN is the largest of all
    UNROLL for (int v = 0; v < QUARTER_VECS; v++) {
        UNROLL for (int q = 0, i = v * LANES; q < 4; q++, i += QUARTER)
            x[q][v] = vec_load_first(from + i, count - i, 0);
        UNROLL for (int half = 0; half < 2; half++) {
            uvec bits = doubled_sums(x[2 * half][v], x[2 * half + 1][v]);
            memcpy(sums[half] + v * LANES, &bits, sizeof bits);
        }
    }
    for (int i = 0; i < QUARTER; i++) largest = MAX(largest, MAX(sums[0][i], sums[1][i]));
    memcpy(&out->scale, &largest, sizeof largest);
    out->scale *= 0.5f / LARGEST_SUM;

    const vec rounder = vec_splat(0x1.8p23f);  // adding it leaves the nearest integer's low bits
    vec inverse = vec_splat(1 / out->scale);
    uvec totals = {0};
    UNROLL for (int v = 0; v < QUARTER_VECS; v++) {
        uvec words = {0};
        UNROLL for (int q = 0; q < 4; q++) {
            uvec rounded = (uvec)(x[q][v] * inverse + rounder) - (uvec)rounder;
            words |= (rounded & 0xff) << 8 * q;
            totals += rounded;
        }
        memcpy(out->words + v * LANES, &words, sizeof words);
    }
    uint32_t total = 0;
    for (int i = 0; i < LANES; i++) total += totals[i];
    out->start = (int32_t)(total * -INT8_OFFSET);
}

static void quantize_row(const float *x, int count, Int8Group *out) {
    for (; count >= INT8_GROUP; x += INT8_GROUP, count -= INT8_GROUP)
        quantize_group(x, INT8_GROUP, out++);
    if (count) quantize_group(x, count, out);
}

// The compiler vectorises these loops, given a constant count.
INLINE void quantize_block(const float *x, int count, Int8Block *restrict out) {
    uint32_t bits[LARGEST_BLOCK], largest = 0;  // as bits, a NaN is the largest of all
    memcpy(bits, x, count * sizeof(float));
    for (int i = 0; i < count; i++) largest = MAX(largest, bits[i] & 0x7fffffff);
    float size, rounded[LARGEST_BLOCK];
    memcpy(&size, &largest, sizeof size);
    const float inverse = 127 / MAX(size, 0x1p-100f);
    for (int i = 0; i < count; i++) rounded[i] = x[i] * inverse + 0x1.8p23f;
    memcpy(bits, rounded, count * sizeof(float));  // the low 16 bits are the nearest integer's
    for (int i = 0; i < count; i++) out->values[i] = (int8_t)bits[i];
    uint32_t sums[4] = {0};
    UNROLL for (int i = 0; i < count; i += 4)
        for (int j = 0; j < 4; j++) sums[j] -= bits[i + j];
    out->negated_sums[0] = (int16_t)(sums[0] + sums[1]);
    out->negated_sums[1] = (int16_t)(sums[2] + sums[3]);
    out->scale = size / 127;
}

INLINE void quantize_blocks(const Matrix *m, const float *x, int block, char *out) {
    const bool has_order = m->four_bit.has_order;
    for (int first = 0; first < m->inputs; first += block, out += block_bytes(block)) {
        float ordered[LARGEST_BLOCK];
        for (int i = 0; has_order && i < block; i++) ordered[i] = x[m->order[first + i]];
        quantize_block(has_order ? ordered : x + first, block, (Int8Block *)out);
    }
}

static void prepare_for_four_bits(const Matrix *m, const float *x, float *out) {
    if (m->type == FLOAT32) {
        for (int i = 0; i < m->inputs; i++) out[i] = x[m->order[i]];
        return;
    }
    switch (block_inputs(m)) {
    case 8: quantize_blocks(m, x, 8, (char *)out); break;
    case 16: quantize_blocks(m, x, 16, (char *)out); break;
    default: quantize_blocks(m, x, LARGEST_BLOCK, (char *)out);
    }
}

typedef struct {
    const Matrix *matrix;
    Rows x, out;
    const int *picks;  // or NULL
    int count;
} Job;

static void run_task(const void *argument, int index, int thread) {
    const Job *job = argument;
    const Matrix *m = job->matrix;
    for (int row = index * TASK_ROWS; row < MIN(job->count, (index + 1) * TASK_ROWS); row++) {
        float *x = row_at(job->x, job->picks ? job->picks[row] : row), *out = row_at(job->out, row);
        if (is_four_bit(m)) prepare_for_four_bits(m, x, out);
        else if (m->type == INT8_DOT) quantize_row(x, m->inputs, (Int8Group *)out);
        else round_row(x, m->inputs, out);
    }
}

Rows round_picked_inputs(Team *team, const Matrix *m, Rows x, const int *picks, int count,
                         Rows room) {
    room.stride = rounded_stride(m);
    team_run(team, run_task, &(Job){m, x, room, picks, count}, CEIL_DIV(count, TASK_ROWS));
    return room;
}

Rows round_inputs(Team *team, const Matrix *m, Rows x, int count, Rows room) {
    if (step_inputs(m->type) == 1 && !m->four_bit.has_order) return x;
    return round_picked_inputs(team, m, x, NULL, count, room);
}
