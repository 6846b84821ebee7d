// Causal attention over the paged pool, shared out among threads.
//
// A query's result is its spans' partials, merged from first to last. Usually one task walks all
// the spans. When that would leave threads idle, as in one long decode, each span is a task and
// the merge follows. The operations are the same either way, and so are the bits.
#include "attention.h"

#include <stdlib.h>

#include "reserve.h"
#include "span.h"

#define BUNDLE_ROWS (8 * TILE_ROWS)
#define TASKS_PER_THREAD 4        // with fewer, spans become tasks
#define SPLIT_BYTES (8 << 20)     // for their partials

// Queries of one sequence that share a KV head, and so each read of a span. Row r of a run of
// tokens is the token r / sharing, and that token's query head r % sharing of the KV head.
typedef struct {
    int token, first_row, rows;
    int spans;
    int first_piece;  // when split: its place among all spans of all bundles
    size_t first_partial;
} Bundle;

struct Attention {
    Team *team;
    const KvPool *pool;
    int sharing;  // query heads per KV head
    char *scratch;
    size_t scratch_bytes;  // of each thread
    Partial *split_partials;

    const Token *tokens;
    Bundle *bundles;
    int bundle_count;
    int pieces;  // 0 if not split

    int layer;
    Rows queries, out;
};

Attention *attention_create(Team *team, const KvPool *pool, int heads, int max_tokens) {
    Attention *a = calloc(1, sizeof *a);
    if (!a) return NULL;
    *a = (Attention){.team = team, .pool = pool, .sharing = heads / pool->heads};
    a->scratch_bytes = (BUNDLE_ROWS + TILE_ROWS) * partial_bytes(pool->head_dim) +
                       span_scratch_bytes(pool->head_dim);
    a->scratch = reserve_bytes(team_size(team) * a->scratch_bytes);
    a->split_partials = reserve_bytes(SPLIT_BYTES);
    a->bundles = calloc((size_t)max_tokens * CEIL_DIV(a->sharing, BUNDLE_ROWS), sizeof(Bundle));
    if (a->scratch && a->split_partials && a->bundles) return a;
    attention_destroy(a);
    return NULL;
}

void attention_destroy(Attention *a) {
    if (!a) return;
    free(a->scratch);
    free(a->split_partials);
    free(a->bundles);
    free(a);
}

static int row_token(const Attention *a, const Bundle *b, int row) {
    return b->token + (b->first_row + row) / a->sharing;
}

static int row_keys(const Attention *a, const Bundle *b, int row) {
    return a->tokens[row_token(a, b, row)].position + 1;
}

static float *row_head(const Attention *a, const Bundle *b, int row, int head, Rows rows) {
    int query_head = head * a->sharing + (b->first_row + row) % a->sharing;
    return row_at(rows, row_token(a, b, row)) + query_head * a->pool->head_dim;
}

void attention_plan(Attention *a, const Token *tokens, int count) {
    a->tokens = tokens;
    a->bundle_count = 0;
    int pieces = 0, longest = 0;
    size_t partials = 0;
    for (int token = 0, end; token < count; token = end) {
        for (end = token + 1; end < count; end++)
            if (tokens[end].table != tokens[token].table ||
                tokens[end].position <= tokens[end - 1].position)
                break;
        for (int row = 0, rows = (end - token) * a->sharing; row < rows; row += BUNDLE_ROWS) {
            Bundle *b = &a->bundles[a->bundle_count++];
            *b = (Bundle){token, row, MIN(BUNDLE_ROWS, rows - row), 0, pieces, partials};
            b->spans = CEIL_DIV(row_keys(a, b, b->rows - 1), SPAN_KEYS);
            pieces += b->spans;
            partials += (size_t)b->spans * b->rows * a->pool->heads;
            longest = MAX(longest, b->spans);
        }
    }
    int threads = team_size(a->team);
    bool lopsided = longest * threads * TASKS_PER_THREAD > pieces * a->pool->heads;
    bool fits = partials * partial_bytes(a->pool->head_dim) <= SPLIT_BYTES;
    a->pieces = threads > 1 && longest > 1 && lopsided && fits ? pieces : 0;
}

static Partial *thread_partials(const Attention *a, int thread) {
    return (Partial *)(a->scratch + thread * a->scratch_bytes);
}

static SpanPlace span_place(const Attention *a, const Bundle *b, int head, int index) {
    int start = index * SPAN_KEYS, keys = MIN(SPAN_KEYS, row_keys(a, b, b->rows - 1) - start);
    return (SpanPlace){a->tokens[b->token].table, a->layer, head, start, keys};
}

// The span that follows in the order of the tasks, which this thread will most likely run next.
static SpanPlace next_place(const Attention *a, const Bundle *b, int head, int index) {
    if (index + 1 < b->spans) return span_place(a, b, head, index + 1);
    if (b + 1 < a->bundles + a->bundle_count) return span_place(a, b + 1, head, 0);
    return span_place(a, a->bundles, (head + 1) % a->pool->heads, 0);
}

// Stores each row's partial for one span in `partials`, or merges it into the one there.
// Rows that come before the span are left alone.
static void attend_span(const Attention *a, const Bundle *b, int head, int index, int thread,
                        Partial *partials, bool merge) {
    int dim = a->pool->head_dim, start = index * SPAN_KEYS;
    Partial *fresh = partial_at(thread_partials(a, thread), BUNDLE_ROWS, dim);
    Span span;
    span_find(&span, a->pool, span_place(a, b, head, index), next_place(a, b, head, index),
              (char *)partial_at(fresh, TILE_ROWS, dim));
    int row = 0;
    while (row_keys(a, b, row) <= start) row++;
    for (int tiles = CEIL_DIV(b->rows - row, TILE_ROWS); tiles > 0; tiles--) {
        int rows = (b->rows - row) / tiles, visible[TILE_ROWS];
        const float *queries[TILE_ROWS];
        for (int r = 0; r < rows; r++) {
            queries[r] = row_head(a, b, row + r, head, a->queries);
            visible[r] = MIN(SPAN_KEYS, row_keys(a, b, row + r) - start);
        }
        span_attend(&span, queries, visible, rows, merge ? fresh : partial_at(partials, row, dim));
        for (int r = 0; merge && r < rows; r++)
            partial_merge(partial_at(partials, row + r, dim), partial_at(fresh, r, dim), dim);
        row += rows;
    }
}

static void write_results(const Attention *a, const Bundle *b, int head, Partial *totals) {
    int dim = a->pool->head_dim;
    for (int row = 0; row < b->rows; row++) {
        const Partial *total = partial_at(totals, row, dim);
        float *out = row_head(a, b, row, head, a->out), scale = 1 / total->weight;
        for (int d = 0; d < dim; d += LANES)
            vec_store_first(out + d, vec_load(total->sum + d) * scale, dim - d);
    }
}

static void run_bundle(const void *job, int index, int thread) {
    const Attention *a = job;
    const Bundle *b = &a->bundles[index % a->bundle_count];
    int head = index / a->bundle_count;
    Partial *totals = thread_partials(a, thread);
    for (int span = 0; span < b->spans; span++)
        attend_span(a, b, head, span, thread, totals, span > 0);
    write_results(a, b, head, totals);
}

static Partial *piece_partials(const Attention *a, const Bundle *b, int head, int span) {
    size_t index = b->first_partial + ((size_t)head * b->spans + span) * b->rows;
    return partial_at(a->split_partials, index, a->pool->head_dim);
}

static void run_piece(const void *job, int index, int thread) {
    const Attention *a = job;
    int head = index / a->pieces, piece = index % a->pieces;
    const Bundle *b = a->bundles;
    while (piece >= b->first_piece + b->spans) b++;
    int span = piece - b->first_piece;
    attend_span(a, b, head, span, thread, piece_partials(a, b, head, span), false);
}

static void merge_pieces(const void *job, int index, int thread) {
    const Attention *a = job;
    const Bundle *b = &a->bundles[index % a->bundle_count];
    int head = index / a->bundle_count, dim = a->pool->head_dim;
    Partial *totals = piece_partials(a, b, head, 0);
    for (int row = 0; row < b->rows; row++)
        for (int span = 1; span * SPAN_KEYS < row_keys(a, b, row); span++)
            partial_merge(partial_at(totals, row, dim),
                          partial_at(piece_partials(a, b, head, span), row, dim), dim);
    write_results(a, b, head, totals);
}

void attention_run(Attention *a, int layer, Rows queries, Rows out) {
    a->layer = layer;
    a->queries = queries;
    a->out = out;
    team_run(a->team, run_piece, a, a->pieces * a->pool->heads);
    team_run(a->team, a->pieces ? merge_pieces : run_bundle, a, a->bundle_count * a->pool->heads);
}
