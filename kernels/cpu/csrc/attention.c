// Causal attention over a pool, shared out among threads.
//
// A query's result is its spans' partials, merged from first to last. Usually one task walks all
// the spans. When that would leave threads idle, as in one long decode, each span is a task and
// the merge follows. The operations are the same either way, and so are the bits.
#include "attention.h"

#include <math.h>
#include <stdlib.h>

#include "rows.h"
#include "span.h"

#define RUN_ROWS (16 * TILE_ROWS)
#define TASKS_PER_THREAD 4        // with fewer, spans become tasks
#define SPLIT_BYTES (8 << 20)     // for their partials
#define LATENT_SPLIT_BYTES (128 << 20)  // with one KV head, a decode has hardly any other tasks

// Queries of one sequence that share a KV head, and so each read of a span. Row r of consecutive
// tokens is the token r / sharing, and that token's query head r % sharing of the KV head.
typedef struct {
    int token, first_row, rows;
    int first_span, spans;  // those that its rows' windows touch
    int first_split;  // when split: its place among all spans of all query runs
    size_t first_partial;
} QueryRun;

struct Attention {
    Team *team;
    const KvPool *pool;
    int heads, value_dim;  // the pool's
    char *scratch;
    size_t scratch_bytes;  // of each thread
    Partial *split_partials;
    size_t split_bytes;

    // The rest is of the operation that is running.
    const Attend *op;
    const Token *tokens;
    float query_scale;
    int sharing;  // query heads per KV head
    int window;
    QueryRun *runs;
    int run_count;
    int splits;  // 0 if not split
};

Attention *attention_create(Team *team, const KvPool *pool, int query_heads) {
    Attention *a = calloc(1, sizeof *a);
    if (!a) return NULL;
    *a = (Attention){team, pool, pool->blocks.heads, .value_dim = value_dim(pool)};
    a->scratch_bytes = (RUN_ROWS + TILE_ROWS) * partial_bytes(a->value_dim) +
                       span_scratch_bytes(pool->head_dim);
    a->scratch = reserve_bytes(team_size(team) * a->scratch_bytes);
    a->split_bytes = pool->latent_rank ? LATENT_SPLIT_BYTES : SPLIT_BYTES;
    a->split_partials = reserve_bytes(a->split_bytes);
    size_t per_token = CEIL_DIV(query_heads / a->heads, RUN_ROWS);
    a->runs = calloc(SLICE_TOKENS * per_token, sizeof(QueryRun));
    if (a->scratch && a->split_partials && a->runs) return a;
    attention_destroy(a);
    return NULL;
}

void attention_destroy(Attention *a) {
    if (!a) return;
    free(a->scratch);
    free(a->split_partials);
    free(a->runs);
    free(a);
}

static int row_token(const Attention *a, const QueryRun *b, int row) {
    return b->token + (b->first_row + row) / a->sharing;
}

// The positions that a row sees.
static Keys row_keys(const Attention *a, const QueryRun *b, int row) {
    int end = a->tokens[row_token(a, b, row)].position + 1;
    return (Keys){MAX(end - a->window, 0), end};
}

static Keys run_keys(const Attention *a, const QueryRun *b) {
    return (Keys){row_keys(a, b, 0).first, row_keys(a, b, b->rows - 1).end};
}

// Those of some positions that lie in the span from `start`.
static Keys within(Keys keys, int start) {
    return (Keys){MAX(keys.first - start, 0), MIN(keys.end - start, SPAN_KEYS)};
}

static int query_head(const Attention *a, const QueryRun *b, int row, int head) {
    return head * a->sharing + (b->first_row + row) % a->sharing;
}

static const float *row_query(const Attention *a, const QueryRun *b, int row, int head) {
    const float *queries = row_at(a->op->queries, row_token(a, b, row));
    return queries + query_head(a, b, row, head) * a->pool->head_dim;
}

// Divides the work for the first `count` tokens.
static void plan(Attention *a, int count) {
    const Token *tokens = a->tokens;
    a->run_count = 0;
    int splits = 0, longest = 0;
    size_t partials = 0;
    for (int token = 0, end; token < count; token = end) {
        for (end = token + 1; end < count; end++)
            if (tokens[end].entry != tokens[token].entry ||
                tokens[end].position <= tokens[end - 1].position)
                break;
        for (int row = 0, rows = (end - token) * a->sharing; row < rows; row += RUN_ROWS) {
            QueryRun *b = &a->runs[a->run_count++];
            *b = (QueryRun){token, row, MIN(RUN_ROWS, rows - row), 0, 0, splits, partials};
            Keys keys = run_keys(a, b);
            b->first_span = keys.first / SPAN_KEYS;
            b->spans = CEIL_DIV(keys.end, SPAN_KEYS) - b->first_span;
            splits += b->spans;
            partials += (size_t)b->spans * b->rows * a->heads;
            longest = MAX(longest, b->spans);
        }
    }
    int threads = team_size(a->team);
    bool lopsided = longest * threads * TASKS_PER_THREAD > splits * a->heads;
    bool fits = partials * partial_bytes(a->value_dim) <= a->split_bytes;
    a->splits = threads > 1 && longest > 1 && lopsided && fits ? splits : 0;
}

static Partial *thread_partials(const Attention *a, int thread) {
    return (Partial *)(a->scratch + thread * a->scratch_bytes);
}

// Here and below, a span's `index` counts from the query run's first.
static SpanPlace span_place(const Attention *a, const QueryRun *b, int head, int index) {
    int start = (b->first_span + index) * SPAN_KEYS;
    Keys keys = within(run_keys(a, b), start);
    return (SpanPlace){a->tokens[b->token].tables[a->op->pool], a->op->cache, head, start, keys};
}

// The span that follows in the order of the tasks, which this thread will most likely run next.
static SpanPlace next_place(const Attention *a, const QueryRun *b, int head, int index) {
    if (index + 1 < b->spans) return span_place(a, b, head, index + 1);
    if (b + 1 < a->runs + a->run_count) return span_place(a, b + 1, head, 0);
    return span_place(a, a->runs, (head + 1) % a->heads, 0);
}

// Stores each row's partial for one span in `partials`, or with `merge`, folds it into the one
// there unless it is the row's first. Rows that see none of the span are left alone.
static void attend_span(const Attention *a, const QueryRun *b, int head, int index, int thread,
                        Partial *partials, bool merge) {
    SpanPlace place = span_place(a, b, head, index);
    int dim = a->value_dim, start = place.start, row = 0, end = b->rows;
    while (row_keys(a, b, row).end <= start) row++;
    while (row_keys(a, b, end - 1).first >= start + SPAN_KEYS) end--;
    if (row >= end) return;
    Partial *fresh = partial_at(thread_partials(a, thread), RUN_ROWS, dim);
    Span span;
    span_find(&span, a->pool, place, next_place(a, b, head, index), end - row,
              (char *)partial_at(fresh, TILE_ROWS, dim));
    for (int tiles = CEIL_DIV(end - row, TILE_ROWS); tiles > 0; tiles--) {
        int rows = (end - row) / tiles;
        const float *queries[TILE_ROWS];
        _Alignas(CACHE_LINE) float scaled[TILE_ROWS][ROUND_UP(a->pool->head_dim, 2 * LANES)];
        Keys seen[TILE_ROWS], visible[TILE_ROWS];
        for (int r = 0; r < rows; r++) {
            span_query(a->pool, row_query(a, b, row + r, head), a->query_scale, scaled[r]);
            queries[r] = scaled[r];
            seen[r] = row_keys(a, b, row + r);
            visible[r] = within(seen[r], start);
        }
        span_attend(&span, queries, visible, rows, merge ? fresh : partial_at(partials, row, dim));
        for (int r = 0; merge && r < rows; r++) {
            Partial *total = partial_at(partials, row + r, dim), *next = partial_at(fresh, r, dim);
            if (seen[r].first < start) partial_merge(total, next, dim);
            else memcpy(total, next, partial_bytes(dim));
        }
        row += rows;
    }
}

// What the sum is multiplied by once a sink, a score with no value, has joined the softmax.
static float scale_with_sink(const Partial *total, float sink) {
    float top = MAX(total->top, sink);
    vec weights = vec_exp2((vec){total->top - top, sink - top});
    return weights[0] / (total->weight * weights[0] + weights[1]);
}

static void write_result(const Attention *a, const QueryRun *b, int row, int head,
                         const Partial *total) {
    const Attend *op = a->op;
    int dim = a->value_dim, index = query_head(a, b, row, head);
    float *out = row_at(op->out, row_token(a, b, row)) + index * dim;
    float scale = op->sinks ? scale_with_sink(total, op->sinks[index] * LOG2_E) : 1 / total->weight;
    scale *= op->value_scale;
    for (int d = 0; d < dim; d += LANES)
        vec_store_first(out + d, vec_load(total->sum + d) * scale, dim - d);
}

static void attend_run(const void *job, int index, int thread) {
    const Attention *a = job;
    const QueryRun *b = &a->runs[index % a->run_count];
    int head = index / a->run_count;
    Partial *totals = thread_partials(a, thread);
    for (int span = 0; span < b->spans; span++)
        attend_span(a, b, head, span, thread, totals, span > 0);
    for (int row = 0; row < b->rows; row++)
        write_result(a, b, row, head, partial_at(totals, row, a->value_dim));
}

static Partial *split_partials(const Attention *a, const QueryRun *b, int head, int span) {
    size_t index = b->first_partial + ((size_t)head * b->spans + span) * b->rows;
    return partial_at(a->split_partials, index, a->value_dim);
}

static void attend_split(const void *job, int index, int thread) {
    const Attention *a = job;
    int head = index / a->splits, split = index % a->splits;
    const QueryRun *b = a->runs;
    while (split >= b->first_split + b->spans) b++;
    int span = split - b->first_split;
    attend_span(a, b, head, span, thread, split_partials(a, b, head, span), false);
}

static void merge_splits(const void *job, int index, int thread) {
    const Attention *a = job;
    const QueryRun *b = &a->runs[index % a->run_count];
    int head = index / a->run_count, dim = a->value_dim;
    for (int row = 0; row < b->rows; row++) {
        Keys keys = row_keys(a, b, row);
        int span = keys.first / SPAN_KEYS - b->first_span;
        Partial *total = partial_at(split_partials(a, b, head, span), row, dim);
        while (++span < CEIL_DIV(keys.end, SPAN_KEYS) - b->first_span)
            partial_merge(total, partial_at(split_partials(a, b, head, span), row, dim), dim);
        write_result(a, b, row, head, total);
    }
}

void attention_run(Attention *a, const Attend *op, const Token *tokens, int count) {
    a->op = op;
    a->tokens = tokens;
    a->sharing = op->queries.width / a->pool->head_dim / a->heads;
    a->window = window_of(op);
    a->query_scale = op->scale ? LOG2_E * op->scale : LOG2_E / sqrtf(a->pool->head_dim);
    a->query_scale *= op->key_scale;
    plan(a, count);
    team_run(a->team, attend_split, a, a->splits * a->heads);
    team_run(a->team, a->splits ? merge_splits : attend_run, a, a->run_count * a->heads);
}
