// Attention of a few queries over one span of keys.
//
// A sequence's keys are cut into spans at fixed positions. What a query gets from a span depends
// on nothing but that query and the keys that it may see.
#pragma once

#include "kv_pool.h"

#define SPAN_KEYS 256
#define SPAN_GROUPS (SPAN_KEYS / GROUP_KEYS)

// Keys `first` to `end - 1`, counted from a span's start.
typedef struct {
    int first, end;
} Keys;

// Those keys, of the span from position `start`, of one head of the sequence with this table.
typedef struct {
    const int32_t *table;
    int cache, head, start;
    Keys keys;
} SpanPlace;

typedef struct {
    int head_dim, value_dim;  // a value is the start of its row in the group
    ElementType type;
    const char *groups[SPAN_GROUPS];  // each of GROUP_KEYS tokens, laid out as in the pool
    const char *upcoming[SPAN_GROUPS];  // the next span's, whose keys are fetched meanwhile
    bool cached;  // a tile has been through it, so there is nothing left to fetch
} Span;

// A softmax-weighted sum that is not yet divided by its weight.
typedef struct {
    float top;     // the largest score, as a power of two, which all weights are relative to
    float weight;  // their total
    _Alignas(CACHE_LINE) float sum[];  // value_dim, padded to whole tiles
} Partial;

INLINE size_t partial_bytes(int value_dim) {
    return sizeof(Partial) + ROUND_UP(ROUND_UP(value_dim, TILE_COLS) * sizeof(float), CACHE_LINE);
}

INLINE Partial *partial_at(Partial *first, size_t index, int value_dim) {
    return (Partial *)((char *)first + index * partial_bytes(value_dim));
}

// Enough for `span_find` to regroup blocks that are smaller than a group, or to widen or unfold a
// span.
INLINE size_t span_scratch_bytes(int head_dim) {
    return ((size_t)SPAN_KEYS * 2 * head_dim + 64) * sizeof(float);
}

// `rows` is how many queries will attend to it.
void span_find(Span *span, const KvPool *pool, SpanPlace place, SpanPlace next, int rows,
               char *scratch);

// Scales a query, whose scores must then be exponents of two, and rounds it if the pool's type
// takes dot products. `out` has room for head_dim floats, rounded up to two vectors.
void span_query(const KvPool *pool, const float *query, float scale, float *out);

// Row r's query, [head_dim] from `span_query`, sees visible[r]: at least one key, with both bounds
// ascending by row. Writes `rows` partials, at most TILE_ROWS.
void span_attend(Span *span, const float *const *queries, const Keys *visible, int rows,
                 Partial *out);

// Folds a later span's partial into that of the spans before it.
void partial_merge(Partial *total, const Partial *next, int value_dim);
