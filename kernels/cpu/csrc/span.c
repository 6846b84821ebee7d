// Attention of a few queries over one span of keys.
#include "span.h"

#include <math.h>

#include "latent.h"

#define LEAST_WIDENED_ROWS (4 * TILE_ROWS)

// In a latent cache, the key itself.
static const char *find_group(const KvPool *pool, SpanPlace place, int key) {
    int position = place.start + key, size = pool->block_size;
    int block = place.table[position >> __builtin_ctz(size)];
    if (pool->latent_rank) return latent_key(pool, block, position & (size - 1), place.cache);
    return kv_group(pool, block, position & (size - 1), place.cache, place.head);
}

// Copies blocks that are smaller than a group into whole groups.
INLINE void regroup(const KvPool *pool, SpanPlace place, char *scratch, ElementType type) {
    const size_t size = element_bytes(type);
    int dim = pool->head_dim, tokens = pool->block_size;
    for (int key = ROUND_DOWN(place.keys.first, tokens); key < place.keys.end; key += tokens) {
        const char *from = find_group(pool, place, key);
        int first = key % GROUP_KEYS;
        char *group = scratch + (key - first) * 2 * dim * size;
        for (int t = 0; t < tokens; t++)
            for (int d = 0; d < dim; d++)
                memcpy(group + key_place(type, GROUP_KEYS, first + t, d) * size,
                       from + key_place(type, tokens, t, d) * size, size);
        char *values = group + value_place(type, GROUP_KEYS, dim, first, 0) * size;
        if (type != BFLOAT16_DOT || tokens > 1)
            memcpy(values, from + tokens * dim * size, tokens * dim * size);
        else
            for (int d = 0; d < dim; d++)
                memcpy(values + 2 * d * size, from + (dim + d) * size, size);
    }
}

// The nearest key that is wanted. Its group stands in for one that is not: a tile of scores may
// be wide enough to read it, and those scores are masked.
static int nearest(Keys keys, int key) { return MIN(MAX(key, keys.first), keys.end - 1); }

// Widens the groups once, which many queries would otherwise do in every tile.
INLINE void widen_span(Span *span, Keys keys, float *scratch, ElementType type) {
    const size_t floats = GROUP_KEYS * 2 * span->head_dim;
    for (int g = keys.first / GROUP_KEYS; g < CEIL_DIV(keys.end, GROUP_KEYS); g++) {
        const char *from = span->groups[g];
        for (size_t i = 0; i < floats / LANES; i++)
            vec_store(scratch + g * floats + i * LANES, kv_load(type, from, i));
    }
    for (int g = 0; g < SPAN_GROUPS; g++)
        span->groups[g] = (char *)(scratch + nearest(keys, g * GROUP_KEYS) / GROUP_KEYS * floats);
    span->type = FLOAT32;
}

static void unfold_span(const KvPool *pool, SpanPlace place, char *scratch, size_t group_bytes) {
    for (int g = place.keys.first / GROUP_KEYS; g < CEIL_DIV(place.keys.end, GROUP_KEYS); g++) {
        const char *keys[GROUP_KEYS];
        for (int t = 0; t < GROUP_KEYS; t++)
            keys[t] = find_group(pool, place, nearest(place.keys, g * GROUP_KEYS + t));
        latent_unfold(pool, keys, scratch + g * group_bytes);
    }
}

void span_find(Span *span, const KvPool *pool, SpanPlace place, SpanPlace next, int rows,
               char *scratch) {
    bool copied = pool->latent_rank || pool->block_size < GROUP_KEYS;
    span->head_dim = pool->head_dim;
    span->value_dim = value_dim(pool);
    span->type = pool->latent_rank ? unfolded_type(pool->type) : pool->type;
    span->cached = false;
    size_t group_bytes = GROUP_KEYS * 2 * pool->head_dim * element_bytes(span->type);
#define REGROUP(type) regroup(pool, place, scratch, type)
    if (pool->latent_rank) unfold_span(pool, place, scratch, group_bytes);
    else if (copied) FOR_POOL_TYPE(pool->type, REGROUP);
    for (int g = 0; g < SPAN_GROUPS; g++) {
        int key = nearest(place.keys, g * GROUP_KEYS);
        span->groups[g] =
            copied ? scratch + key / GROUP_KEYS * group_bytes : find_group(pool, place, key);
        span->upcoming[g] = find_group(pool, next, nearest(next.keys, g * GROUP_KEYS));
    }
    if (copied || rows < LEAST_WIDENED_ROWS) return;
    if (pool->type == BFLOAT16) widen_span(span, place.keys, (float *)scratch, BFLOAT16);
    if (pool->type == FLOAT16) widen_span(span, place.keys, (float *)scratch, FLOAT16);
}

void span_query(const KvPool *pool, const float *query, float scale, float *out) {
    int dim = pool->head_dim;
    for (int d = 0; d < dim; d += 2 * LANES) {
        vec first = vec_load_first(query + d, dim - d, 0) * scale;
        vec second = vec_load_first(query + d + LANES, dim - d - LANES, 0) * scale;
        if (pool->type == BFLOAT16_DOT) store_bfloat16(out + d / 2, first, second);
        else vec_store(out + d, first), vec_store(out + d + LANES, second);
    }
}

typedef float Scores[SPAN_KEYS];

// How many terms of a sum a lane holds. Below, `d` in `score` and `key` in `mix` count lanes.
INLINE int depth(ElementType type) { return type == BFLOAT16_DOT ? 2 : 1; }

INLINE void score(const Span *span, const float *const *queries, Keys keys, Scores *scores,
                  int rows, ElementType type) {
    enum { GROUP_VECS = GROUP_KEYS / LANES };
    const size_t size = element_bytes(type) * depth(type);
    const size_t dim = span->head_dim / depth(type), step = GROUP_KEYS * size;
    // The first tile fetches the same groups' values, which `mix` will want. The rest fetch keys.
    const size_t ahead = span->cached ? 8 : dim;
    // Where a vector is a whole group, its pair is the next dimension. There is an even number.
    const int dims = type == FLOAT8 && GROUP_VECS == 1 ? 2 : 1;
    for (int key = ROUND_DOWN(keys.first, TILE_COLS); key < keys.end; key += TILE_COLS) {
        const char *columns[TILE_VECS];
        vec sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            columns[v] = span->groups[key / GROUP_KEYS + v / GROUP_VECS] +
                         (TILE_COLS < GROUP_KEYS ? key % GROUP_KEYS : 0) * size;
            UNROLL for (int r = 0; r < rows; r++) sums[r][v] = vec_splat(0);
        }
        for (size_t d = 0; d < dim; d += dims) {
            UNROLL for (int v = 0; v < TILE_VECS; v += GROUP_VECS)
                __builtin_prefetch(columns[v] + (ahead + d) * step, 0, 3);
            UNROLL for (int i = 0; i < dims; i++) {
                vec k[TILE_VECS];
                UNROLL for (int v = 0; v < TILE_VECS; v++)
                    k[v] = kv_load(type, columns[v] + d * step, i + v % GROUP_VECS);
                UNROLL for (int r = 0; r < rows; r++)
                    UNROLL for (int v = 0; v < TILE_VECS; v++)
                        sums[r][v] =
                            vec_multiply_add(depth(type) > 1, queries[r] + d + i, k[v], sums[r][v]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                vec_store(scores[r] + key + v * LANES, sums[r][v] * kv_unit(type));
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

// In place, from the start of the row.
static void round_weights(float *weights, Keys keys) {
    for (int key = ROUND_DOWN(keys.first, 2 * LANES); key < keys.end; key += 2 * LANES)
        store_bfloat16(weights + key / 2, vec_load(weights + key), vec_load(weights + key + LANES));
}

INLINE void mix_key(vec sums[][TILE_VECS], const char *value, Scores *weights, size_t key,
                    uint32_t mask, int rows, ElementType type) {
    vec x[TILE_VECS];
    UNROLL for (int v = 0; v < TILE_VECS; v++) x[v] = (vec)((uvec)kv_load(type, value, v) & mask);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECS; v++)
            sums[r][v] = vec_multiply_add(depth(type) > 1, weights[r] + key, x[v], sums[r][v]);
}

INLINE const char *value_at(const Span *span, size_t key, size_t d, ElementType type) {
    const size_t group = GROUP_KEYS / depth(type), size = element_bytes(type) * depth(type);
    return span->groups[key / group] + ((group + key % group) * span->head_dim + d) * size;
}

// Only `keys` are read, so whatever an unused slot holds stays out of the sums. Where the first or
// the last shares its lane with such a slot, that half is masked.
INLINE void mix(const Span *span, Scores *weights, Keys keys, Partial *out, int rows,
                ElementType type) {
    const size_t dim = span->head_dim, size = element_bytes(type) * depth(type);
    const size_t group = GROUP_KEYS / depth(type);
    const size_t first = CEIL_DIV(keys.first, depth(type)), last = keys.end / depth(type);
    size_t next_group = 0, next_element = 0;  // how far the upcoming keys have been fetched
    const size_t value_dim = span->value_dim;
    for (size_t d = 0; d < value_dim; d += TILE_COLS) {
        vec sums[TILE_ROWS][TILE_VECS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++) sums[r][v] = vec_splat(0);
        if (keys.first % depth(type))
            mix_key(sums, value_at(span, first - 1, d, type), weights, first - 1, 0xffff0000, rows,
                    type);
        for (size_t key = first; key < last;) {
            const char *value = value_at(span, key, d, type);
            const char *ahead = span->upcoming[next_group % SPAN_GROUPS] + next_element * size;
            if (span->cached) ahead = value_at(span, MIN(key + group, last - 1), d, type);
            next_element += group * TILE_COLS;
            if (next_element >= group * dim) next_group++, next_element = 0;
            size_t end = MIN(ROUND_UP(key + 1, group), last);
            for (; key < end; key++, value += dim * size, ahead += TILE_COLS * size) {
                UNROLL for (size_t line = 0; line < TILE_COLS * size; line += CACHE_LINE)
                    __builtin_prefetch(ahead + line, 0, 3);
                mix_key(sums, value, weights, key, UINT32_MAX, rows, type);
            }
        }
        if (keys.end % depth(type))
            mix_key(sums, value_at(span, last, d, type), weights, last, 0xffff, rows, type);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                vec_store(partial_at(out, r, value_dim)->sum + d + v * LANES,
                          sums[r][v] * kv_unit(type));
    }
}

INLINE void attend(const Span *span, const float *const *queries, const Keys *visible,
                   Partial *out, int rows) {
    _Alignas(CACHE_LINE) Scores scores[TILE_ROWS];
    Keys keys = {visible[0].first, visible[rows - 1].end};
    Keys pairs = {ROUND_DOWN(keys.first, 2), ROUND_UP(keys.end, 2)};
#define SCORE(type) score(span, queries, keys, scores, rows, type)
    FOR_POOL_TYPE(span->type, SCORE);
    for (int r = 0; r < rows; r++) {
        weigh(scores[r], visible[r], pairs, partial_at(out, r, span->value_dim));
        if (span->type == BFLOAT16_DOT) round_weights(scores[r], keys);
    }
#define MIX(type) mix(span, scores, keys, out, rows, type)
    FOR_POOL_TYPE(span->type, MIX);
}

void span_attend(Span *span, const float *const *queries, const Keys *visible, int rows,
                 Partial *out) {
    switch (rows) {
    case 1: attend(span, queries, visible, out, 1); break;
    case 2: attend(span, queries, visible, out, 2); break;
    case 3: attend(span, queries, visible, out, 3); break;
    case 4: attend(span, queries, visible, out, 4); break;
    case 5: attend(span, queries, visible, out, 5); break;
    case 6: attend(span, queries, visible, out, 6); break;
    }
    span->cached = true;
}

void partial_merge(Partial *total, const Partial *next, int value_dim) {
    float top = MAX(total->top, next->top);
    vec scales = vec_exp2((vec){total->top - top, next->top - top});
    vec before = vec_splat(scales[0]), after = vec_splat(scales[1]);
    total->top = top;
    total->weight = total->weight * scales[0] + next->weight * scales[1];
    for (int d = 0; d < value_dim; d += LANES)
        vec_store(total->sum + d,
                  vec_fma(vec_load(next->sum + d), after, vec_load(total->sum + d) * before));
}
