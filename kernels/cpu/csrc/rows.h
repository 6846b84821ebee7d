// Activations: rows of floats.
#pragma once

#include "core.h"
#include "reserve.h"
#include "simd.h"

INLINE float *row_at(Rows rows, int index) { return rows.data + index * rows.stride; }

INLINE Rows rows_from(Rows rows, int index) {
    return (Rows){row_at(rows, index), rows.stride, rows.width};
}

// Rows are an odd number of cache lines apart, so a tile's rows fall in different cache sets.
INLINE size_t row_stride(int width) {
    size_t line = CACHE_LINE / sizeof(float);
    return (CEIL_DIV(width, line) | 1) * line;
}

INLINE Rows take_rows(Arena *arena, size_t count, int width) {
    size_t stride = row_stride(width);
    return (Rows){arena_take(arena, count * stride * sizeof(float)), stride, width};
}
