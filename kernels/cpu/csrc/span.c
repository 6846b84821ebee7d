// Attention of a few queries over one span of keys.
#include "span.h"

#include <math.h>

static const char *find_group(const KvPool *pool, SpanPlace place, int key) {
    int position = place.start + key, size = pool->block_size;
    int block = place.table[position >> __builtin_ctz(size)];
    return kv_group(pool, block, position & (size - 1), place.cache, place.head);
}

// Copies blocks that are smaller than a group into whole groups.
INLINE void regroup(const KvPool *pool, SpanPlace place, char *scratch, size_t size) {
    int dim = pool->head_dim, tokens = pool->block_size;
    for (int key = ROUND_DOWN(place.keys.first, tokens); key < place.keys.end; key += tokens) {
        const char *from = find_group(pool, place, key);
        int token = key % GROUP_KEYS;
        char *group = scratch + (key - token) * 2 * dim * size;
        for (int t = 0; t < tokens; t++)
            for (int d = 0; d < dim; d++)
                memcpy(group + (d * GROUP_KEYS + token + t) * size, from + (d * tokens + t) * size,
                       size);
        memcpy(group + (GROUP_KEYS + token) * dim * size, from + tokens * dim * size,
               tokens * dim * size);
    }
}

// The nearest key that is wanted. Its group stands in for one that is not: a tile of scores may
// be wide enough to read it, and those scores are masked.
static int nearest(Keys keys, int key) { return MIN(MAX(key, keys.first), keys.end - 1); }

void span_find(Span *span, const KvPool *pool, SpanPlace place, SpanPlace next, char *scratch) {
    bool small = pool->block_size < GROUP_KEYS;
    size_t group_bytes = GROUP_KEYS * 2 * pool->head_dim * element_bytes(pool->fp8);
    span->head_dim = pool->head_dim;
    span->fp8 = pool->fp8;
    if (small && pool->fp8) regroup(pool, place, scratch, 1);
    else if (small) regroup(pool, place, scratch, sizeof(float));
    for (int g = 0; g < SPAN_GROUPS; g++) {
        int key = nearest(place.keys, g * GROUP_KEYS);
        span->groups[g] =
            small ? scratch + key / GROUP_KEYS * group_bytes : find_group(pool, place, key);
        span->upcoming[g] = find_group(pool, next, nearest(next.keys, g * GROUP_KEYS));
    }
}

typedef float Scores[SPAN_KEYS];

// Vector `index` from `from`, to be multiplied by `unit`.
INLINE vec load(bool fp8, const char *from, int index) {
    return fp8 ? vec_load_fp8(from, index) : vec_load(from + index * sizeof(vec));
}

INLINE float unit(bool fp8) { return fp8 ? FP8_UNIT : 1; }

INLINE void score(const Span *span, const float *const *queries, Keys keys, Scores *scores,
                  int rows, bool fp8) {
    enum { GROUP_VECS = GROUP_KEYS / LANES };
    const size_t dim = span->head_dim, step = GROUP_KEYS * element_bytes(fp8);
    // Where a vector is a whole group, its pair is the next dimension. There is an even number.
    const int dims = fp8 && GROUP_VECS == 1 ? 2 : 1;
    for (int key = ROUND_DOWN(keys.first, TILE_COLS); key < keys.end; key += TILE_COLS) {
        const char *columns[TILE_VECS];
        vec sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            columns[v] = span->groups[key / GROUP_KEYS + v / GROUP_VECS] +
                         (TILE_COLS < GROUP_KEYS ? key % GROUP_KEYS : 0) * element_bytes(fp8);
            UNROLL for (int r = 0; r < rows; r++) sums[r][v] = vec_splat(0);
        }
        for (size_t d = 0; d < dim; d += dims) {
            // The same groups' values, which `mix` will want.
            UNROLL for (int v = 0; v < TILE_VECS; v += GROUP_VECS)
                __builtin_prefetch(columns[v] + (dim + d) * step, 0, 2);
            UNROLL for (int i = 0; i < dims; i++) {
                vec k[TILE_VECS];
                UNROLL for (int v = 0; v < TILE_VECS; v++)
                    k[v] = load(fp8, columns[v] + d * step, i + v % GROUP_VECS);
                UNROLL for (int r = 0; r < rows; r++) {
                    vec q = vec_splat(queries[r][d + i]);
                    UNROLL for (int v = 0; v < TILE_VECS; v++)
                        sums[r][v] = vec_fma(q, k[v], sums[r][v]);
                }
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                vec_store(scores[r] + key + v * LANES, sums[r][v] * unit(fp8));
    }
}

// Turns the visible scores into weights, and the rest of `keys` into zeros.
static void weigh(float *scores, Keys visible, Keys keys, Partial *out) {
    int first = ROUND_DOWN(visible.first, 2 * LANES), end = ROUND_UP(visible.end, 2 * LANES);
    for (int key = keys.first; key < first; key++) scores[key] = 0;
    for (int key = first; key < visible.first; key++) scores[key] = -INFINITY;
    for (int key = visible.end; key < end; key++) scores[key] = -INFINITY;
    for (int key = end; key < keys.end; key++) scores[key] = 0;
    vec tops = vec_splat(-INFINITY), weights = vec_splat(0);
    for (int key = first; key < end; key += 2 * LANES)
        tops = vec_max(vec_max(vec_load(scores + key), vec_load(scores + key + LANES)), tops);
    float top = vec_largest(tops);
    for (int key = first; key < end; key += 2 * LANES) {
        vec low = vec_exp2(vec_load(scores + key) - top);
        vec high = vec_exp2(vec_load(scores + key + LANES) - top);
        vec_store(scores + key, low);
        vec_store(scores + key + LANES, high);
        weights += low + high;
    }
    out->top = top;
    out->weight = vec_total(weights);
}

// Only `keys` are read, so whatever an unused slot holds stays out of the sums.
INLINE void mix(const Span *span, Scores *weights, Keys keys, Partial *out, int rows, bool fp8) {
    const size_t dim = span->head_dim, size = element_bytes(fp8);
    size_t next_group = 0, next_element = 0;  // how far the upcoming keys have been fetched
    for (size_t d = 0; d < dim; d += TILE_COLS) {
        vec sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++) sums[r][v] = vec_splat(0);
        for (size_t key = keys.first; key < (size_t)keys.end;) {
            const char *value = span->groups[key / GROUP_KEYS] +
                                ((GROUP_KEYS + key % GROUP_KEYS) * dim + d) * size;
            const char *ahead = span->upcoming[next_group % SPAN_GROUPS] + next_element * size;
            next_element += GROUP_KEYS * TILE_COLS;
            if (next_element >= GROUP_KEYS * dim) next_group++, next_element = 0;
            size_t end = MIN(ROUND_UP(key + 1, GROUP_KEYS), (size_t)keys.end);
            for (; key < end; key++, value += dim * size, ahead += TILE_COLS * size) {
                UNROLL for (size_t line = 0; line < TILE_COLS * size; line += CACHE_LINE)
                    __builtin_prefetch(ahead + line, 0, 2);
                vec x[TILE_VECS];
                UNROLL for (int v = 0; v < TILE_VECS; v++) x[v] = load(fp8, value, v);
                UNROLL for (int r = 0; r < rows; r++) {
                    vec w = vec_splat(weights[r][key]);
                    UNROLL for (int v = 0; v < TILE_VECS; v++)
                        sums[r][v] = vec_fma(w, x[v], sums[r][v]);
                }
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                vec_store(partial_at(out, r, dim)->sum + d + v * LANES, sums[r][v] * unit(fp8));
    }
}

INLINE void attend(const Span *span, const float *const *queries, const Keys *visible,
                   Partial *out, int rows) {
    _Alignas(CACHE_LINE) Scores scores[TILE_ROWS];
    Keys keys = {visible[0].first, visible[rows - 1].end};
    if (span->fp8) score(span, queries, keys, scores, rows, true);
    else score(span, queries, keys, scores, rows, false);
    for (int r = 0; r < rows; r++)
        weigh(scores[r], visible[r], keys, partial_at(out, r, span->head_dim));
    if (span->fp8) mix(span, scores, keys, out, rows, true);
    else mix(span, scores, keys, out, rows, false);
}

void span_attend(const Span *span, const float *const *queries, const Keys *visible, int rows,
                 Partial *out) {
    switch (rows) {
    case 1: attend(span, queries, visible, out, 1); break;
    case 2: attend(span, queries, visible, out, 2); break;
    case 3: attend(span, queries, visible, out, 3); break;
    case 4: attend(span, queries, visible, out, 4); break;
    case 5: attend(span, queries, visible, out, 5); break;
    case 6: attend(span, queries, visible, out, 6); break;
    }
}

void partial_merge(Partial *total, const Partial *next, int head_dim) {
    float top = MAX(total->top, next->top);
    vec scales = vec_exp2((vec){total->top - top, next->top - top});
    vec before = vec_splat(scales[0]), after = vec_splat(scales[1]);
    total->top = top;
    total->weight = total->weight * scales[0] + next->weight * scales[1];
    for (int d = 0; d < head_dim; d += LANES)
        vec_store(total->sum + d,
                  vec_fma(vec_load(next->sum + d), after, vec_load(total->sum + d) * before));
}
