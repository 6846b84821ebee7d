// The gated delta rule: a convolution shared out by token, then a recurrence shared out by head.
//
// Each column of a matrix evolves alone, in one lane. Its two sums for a token, k @ S and q @ S,
// are each one chain of multiply-adds through the rows in order. The pass that updates the matrix
// for a token also sums the next token's k @ S, and the first token has a pass for that alone.
// Both run the same chain on the same numbers, so the bits do not depend on where a chunk starts.
#include "delta.h"

#include <math.h>

#include "activations.h"
#include "norm.h"
#include "rows.h"

// A strip of columns goes through a round of tokens while it and their q and k stay in L1.
#define STRIP_VECS (LANES == 4 ? TILE_VECS : 2)
#define STRIP_COLS (STRIP_VECS * LANES)
#define ROUND_TOKENS 8
#define TASK_TOKENS 16  // of the convolution
#define UNIT_EPS 1e-6f

_Static_assert(BAND_COLS % STRIP_COLS == 0, "a strip lies in one band");

typedef struct {
    const StatePool *pool;
    const DeltaRule *op;
    const Token *tokens;
    int count;
    int starts[SLICE_TOKENS + 1];  // the first row of each entry in the slice, and then `count`
} Job;

static int head_channels(const StateShape *s) { return 2 * s->key_dim + s->group * s->value_dim; }

static size_t matrix_floats(const StateShape *s) { return (size_t)s->key_dim * s->value_dim; }

StatePool state_pool(const StateShape *s) {
    size_t floats = s->group * matrix_floats(s) + (size_t)(s->taps - 1) * head_channels(s);
    Blocks blocks = {.caches = s->caches, .heads = s->kv_heads, .head_bytes = floats * 4};
    return (StatePool){blocks, *s};
}

static float *matrix_in(const Job *job, int block, int value_head) {
    const StateShape *s = &job->pool->shape;
    char *state = block_head(&job->pool->blocks, block, job->op->cache, value_head / s->group);
    return (float *)state + value_head % s->group * matrix_floats(s);
}

static float *history_in(const Job *job, int block, int key_head) {
    const StateShape *s = &job->pool->shape;
    return matrix_in(job, block, key_head * s->group) + s->group * matrix_floats(s);
}

// A key head's q, k or v: its columns in qkvz and the weights, and its place in a history.
typedef struct {
    int column, place, width;
} Part;

enum { Q, K, V, PARTS };

static Part part_of(const StateShape *s, int key_head, int part) {
    int width = part == V ? s->group * s->value_dim : s->key_dim;
    return (Part){part * s->kv_heads * s->key_dim + key_head * width, part * s->key_dim, width};
}

// The convolution's input `back` tokens before a row, or NULL before the sequence's start.
// history: the head's inputs from before the slice, or NULL.
static const float *earlier_input(const Job *job, const float *history, Part part, int row,
                                  int back) {
    const StateShape *s = &job->pool->shape;
    for (; back && row && job->tokens[row - 1].entry == job->tokens[row].entry; back--) row--;
    if (!back) return row_at(job->op->qkvz, row) + part.column;
    return history ? history + (s->taps - 1 - back) * head_channels(s) + part.place : NULL;
}

static void convolve(const Job *job, const float *history, Part part, int row, float *out) {
    const int taps = job->pool->shape.taps, channels = job->op->convolved.width;
    const float *inputs[taps], *weights = job->op->convolution + part.column;
    int first = 0;
    for (int tap = 0; tap < taps; tap++) {
        inputs[tap] = earlier_input(job, history, part, row, taps - 1 - tap);
        first += !inputs[tap];
    }
    for (int i = 0, left = part.width; left > 0; i += LANES, left -= LANES) {
        vec sum = vec_splat(0);
        for (int tap = first; tap < taps; tap++)
            sum = vec_fma(vec_load_first(inputs[tap] + i, left, 0),
                          vec_load_first(weights + tap * channels + i, left, 0), sum);
        vec_store_first(out + i, vec_silu(sum), left);
    }
}

// A row of `convolved` has each key head's channels together, as a history does.
static void convolve_tokens(const void *argument, int index, int thread) {
    const Job *job = argument;
    const StateShape *s = &job->pool->shape;
    int head = index % s->kv_heads, first = index / s->kv_heads * TASK_TOKENS, dim = s->key_dim;
    for (int row = first; row < MIN(first + TASK_TOKENS, job->count); row++) {
        int source = job->tokens[row].source;
        const float *history = source == NO_BLOCK ? NULL : history_in(job, source, head);
        float *q = row_at(job->op->convolved, row) + head * head_channels(s), *k = q + dim;
        for (int part = Q; part < PARTS; part++)
            convolve(job, history, part_of(s, head, part), row, q + part * dim);
        multiply_row(q, NULL, dim, 1 / sqrtf((sum_squares(q, dim) + UNIT_EPS) * dim), q);
        multiply_row(k, NULL, dim, 1 / sqrtf(sum_squares(k, dim) + UNIT_EPS), k);
    }
}

static void store_history(const Job *job, const float *before, int head, int row, int block) {
    const StateShape *s = &job->pool->shape;
    float *history = history_in(job, block, head);
    for (int back = s->taps - 2; back >= 0; back--, history += head_channels(s)) {
        for (int p = Q; p < PARTS; p++) {
            Part part = part_of(s, head, p);
            const float *input = earlier_input(job, before, part, row, back);
            if (input) memcpy(history + part.place, input, part.width * sizeof(float));
            else memset(history + part.place, 0, part.width * sizeof(float));
        }
    }
}

// For an entry's snapshots and its destination, any of which may be its source.
static void store_histories(const Job *job, int head, int first, int end) {
    const StateShape *s = &job->pool->shape;
    const Token *token = &job->tokens[first];
    if (s->taps == 1) return;
    float copy[(s->taps - 1) * head_channels(s)], *before = NULL;
    if (token->source != NO_BLOCK)
        before = memcpy(copy, history_in(job, token->source, head), sizeof copy);
    for (int row = first; row < end; row++) {
        int snapshot = job->tokens[row].slots[BOUNDED];
        if (snapshot != NO_BLOCK) store_history(job, before, head, row, snapshot);
    }
    store_history(job, before, head, end - 1, token->tables[BOUNDED][1]);
}

// Some columns of a matrix. Their rows are `stride` floats apart.
typedef struct {
    int column, width, stride, rows;
    size_t offset;
} Strip;

static Strip strip_at(const StateShape *s, int column) {
    int band = ROUND_DOWN(column, BAND_COLS);
    return (Strip){column, MIN(STRIP_COLS, s->value_dim - column),
                   MIN(BAND_COLS, s->value_dim - band), s->key_dim,
                   (size_t)band * s->key_dim + column - band};
}

// What one token brings to one value head.
typedef struct {
    const float *q, *k, *v, *next_k;
    float decay, strength;
    float *out;
} Update;

// recalled = k @ S. `width` is the strip's, as a constant where the strip is whole.
INLINE void recall(Strip strip, int width, const float *matrix, const float *k, float *recalled) {
    vec sums[STRIP_VECS];
    UNROLL for (int v = 0; v < STRIP_VECS; v++) sums[v] = vec_splat(0);
    matrix += strip.offset;
    for (int i = 0; i < strip.rows; i++, matrix += strip.stride)
        UNROLL for (int v = 0; v < STRIP_VECS; v++) {
            vec state = vec_load_first(matrix + v * LANES, width - v * LANES, 0);
            sums[v] = vec_fma(vec_splat(k[i]), state, sums[v]);
        }
    UNROLL for (int v = 0; v < STRIP_VECS; v++)
        vec_store(recalled + strip.column + v * LANES, sums[v]);
}

// `recalled` comes as this token's k @ S, from before the decay, and leaves as the next token's.
INLINE void advance(Strip strip, int width, const float *from, float *to, const Update *update,
                    float *recalled) {
    const float *q = update->q, *k = update->k, *next_k = update->next_k;
    const vec decay = vec_splat(update->decay);
    vec errors[STRIP_VECS], outputs[STRIP_VECS], next[STRIP_VECS];
    UNROLL for (int v = 0; v < STRIP_VECS; v++) {
        int column = strip.column + v * LANES;
        vec value = vec_load_first(update->v + column, width - v * LANES, 0);
        errors[v] = (value - vec_load(recalled + column) * decay) * update->strength;
        outputs[v] = next[v] = vec_splat(0);
    }
    from += strip.offset, to += strip.offset;
    for (int i = 0; i < strip.rows; i++, from += strip.stride, to += strip.stride) {
        vec key = vec_splat(k[i]), query = vec_splat(q[i]), next_key = vec_splat(next_k[i]);
        UNROLL for (int v = 0; v < STRIP_VECS; v++) {
            vec state = vec_load_first(from + v * LANES, width - v * LANES, 0);
            state = vec_fma(key, errors[v], state * decay);
            vec_store_first(to + v * LANES, state, width - v * LANES);
            outputs[v] = vec_fma(query, state, outputs[v]);
            next[v] = vec_fma(next_key, state, next[v]);
        }
    }
    UNROLL for (int v = 0; v < STRIP_VECS; v++) {
        int column = strip.column + v * LANES;
        vec_store_first(update->out + column, outputs[v], width - v * LANES);
        vec_store(recalled + column, next[v]);
    }
}

// A round of tokens. `from` may be `to`.
INLINE void run_strip(Strip strip, int width, const float *from, float *to, const Update *updates,
                      int count, bool starts_entry, float *recalled) {
    if (starts_entry) recall(strip, width, from, updates->k, recalled);
    for (int t = 0; t < count; t++, from = to)
        advance(strip, width, from, to, updates + t, recalled);
}

static float softplus(float x) { return MAX(x, 0) + log1pf(expf(-fabsf(x))); }

static Update update_of(const Job *job, int value_head, int row, bool last) {
    const StateShape *s = &job->pool->shape;
    const DeltaRule *op = job->op;
    const float *q = row_at(op->convolved, row) + value_head / s->group * head_channels(s);
    const float *k = q + s->key_dim, *b = row_at(op->ba, row) + value_head;
    float time_step = softplus(b[op->ba.width / 2] + op->time_bias[value_head]);
    return (Update){.q = q, .k = k, .v = k + s->key_dim + value_head % s->group * s->value_dim,
                    .next_k = last ? k : k + op->convolved.stride,
                    .decay = expf(-expf(op->log_decay[value_head]) * time_step),
                    .strength = 1 / (1 + expf(-*b)),
                    .out = row_at(op->out, row) + value_head * s->value_dim};
}

static const float *z_of(const Job *job, int value_head, int row) {
    int column = job->op->convolved.width + value_head * job->pool->shape.value_dim;
    return row_at(job->op->qkvz, row) + column;
}

static void fetch(const float *start, int floats) {
    for (int i = 0; i < floats; i += CACHE_LINE / sizeof(float))
        __builtin_prefetch(start + i, 0, 2);
}

// A head's parts of consecutive rows are too far apart for the processor to foresee.
static void fetch_token(const Job *job, int value_head, int row) {
    const StateShape *s = &job->pool->shape;
    const float *q = row_at(job->op->convolved, row) + value_head / s->group * head_channels(s);
    fetch(q, 2 * s->key_dim);
    fetch(q + 2 * s->key_dim + value_head % s->group * s->value_dim, s->value_dim);
    fetch(z_of(job, value_head, row), s->value_dim);
    fetch(row_at(job->op->out, row) + value_head * s->value_dim, s->value_dim);
}

static void gate_output(const Job *job, int value_head, int row, float *out) {
    const int dim = job->pool->shape.value_dim;
    const float *z = z_of(job, value_head, row);
    rms_norm(out, job->op->norm, dim, job->op->eps, out);
    for (int i = 0, left = dim; left > 0; i += LANES, left -= LANES) {
        vec gate = vec_silu(vec_load_first(z + i, left, 0));
        vec_store_first(out + i, vec_load_first(out + i, left, 0) * gate, left);
    }
}

// One value head of one entry. After its first token, the matrix changes in its destination.
static void recur(const void *argument, int index, int thread) {
    const Job *job = argument;
    const StateShape *s = &job->pool->shape;
    const int heads = s->kv_heads * s->group, head = index % heads;
    const int first = job->starts[index / heads], end = job->starts[index / heads + 1];
    const size_t bytes = matrix_floats(s) * sizeof(float);
    const Token *token = &job->tokens[first];
    if (head % s->group == 0) store_histories(job, head / s->group, first, end);
    float *to = matrix_in(job, token->tables[BOUNDED][1], head);
    const float *from =
        token->source == NO_BLOCK ? memset(to, 0, bytes) : matrix_in(job, token->source, head);
    float recalled[ROUND_UP(s->value_dim, STRIP_COLS)];
    for (int row = first, count; row < end; row += count, from = to) {
        Update updates[ROUND_TOKENS];
        int snapshot = NO_BLOCK;  // which ends a round early
        for (count = 0; count < MIN(ROUND_TOKENS, end - row) && snapshot == NO_BLOCK; count++) {
            int at = row + count;
            updates[count] = update_of(job, head, at, at + 1 == end);
            snapshot = job->tokens[at].slots[BOUNDED];
        }
        for (int column = 0, ahead = row + count; column < s->value_dim; column += STRIP_COLS) {
            Strip strip = strip_at(s, column);
            int fetched = row + count + count * (column + strip.width) / s->value_dim;
            while (ahead < MIN(fetched, end)) fetch_token(job, head, ahead++);
            if (strip.width == STRIP_COLS)
                run_strip(strip, STRIP_COLS, from, to, updates, count, row == first, recalled);
            else run_strip(strip, strip.width, from, to, updates, count, row == first, recalled);
        }
        for (int t = 0; t < count; t++) gate_output(job, head, row + t, updates[t].out);
        if (snapshot != NO_BLOCK) memmove(matrix_in(job, snapshot, head), to, bytes);
    }
}

void delta_run(Team *team, const StatePool *pool, const DeltaRule *op, const Token *tokens,
               int count) {
    Job job = {.pool = pool, .op = op, .tokens = tokens, .count = count};
    int entries = 0, key_heads = pool->shape.kv_heads;
    for (int row = 0; row < count; row++)
        if (!row || tokens[row].entry != tokens[row - 1].entry) job.starts[entries++] = row;
    job.starts[entries] = count;
    team_run(team, convolve_tokens, &job, CEIL_DIV(count, TASK_TOKENS) * key_heads);
    team_run(team, recur, &job, entries * key_heads * pool->shape.group);
}
