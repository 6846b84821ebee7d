// Rounds a matmul's inputs to bfloat16, or scales and rounds them to int8.
#include "inputs.h"

#include "rows.h"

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

typedef struct {
    const Matrix *matrix;
    Rows x, out;
    int count;
} Job;

static void run_task(const void *argument, int index, int thread) {
    const Job *job = argument;
    for (int row = index * TASK_ROWS; row < MIN(job->count, (index + 1) * TASK_ROWS); row++) {
        float *x = row_at(job->x, row), *out = row_at(job->out, row);
        if (job->matrix->type == INT8_DOT) quantize_row(x, job->matrix->inputs, (Int8Group *)out);
        else round_row(x, job->matrix->inputs, out);
    }
}

Rows round_inputs(Team *team, const Matrix *m, Rows x, int count, Rows room) {
    if (step_inputs(m->type) == 1) return x;
    room.stride = row_stride(rounded_width(m->inputs));
    team_run(team, run_task, &(Job){m, x, room, count}, CEIL_DIV(count, TASK_ROWS));
    return room;
}
