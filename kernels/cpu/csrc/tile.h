// The innermost loops of a matmul: a few rows by one or more panels, with the sums in registers.
#pragma once

#include "inputs.h"

// On AMD's cores with AVX-512, one row is fastest as one stream that is fetched as non-temporal.
#if defined(__SSE4A__) && defined(__AVX512F__)
#define ONE_STREAM true
#else
#define ONE_STREAM false
#endif
#define ONE_STREAM_AHEAD_BYTES 6144

typedef vec PanelRow[TILE_VECS];

typedef struct {
    const float *in[TILE_ROWS];  // each row's inputs, from the first of these steps
    size_t steps;
    const char *weights;
    size_t panels_apart;  // bytes
    // With one panel, fetched into the cache meanwhile, moving on by `ahead_bytes` at every step.
    const char *ahead;
    size_t ahead_bytes;
    PanelRow *widened;  // where `tile_run_widening` leaves the weights as float32: [steps]
    // sums = start + the products. Both are [panels, rows], and they may be the same.
    const PanelRow *start;
    PanelRow *sums;
} Tile;

INLINE int tile_rows(ElementType type) { return type == INT8_DOT ? INT8_TILE_ROWS : TILE_ROWS; }

// Few rows wait on memory, which is faster when read in several places at once.
INLINE int tile_panels(int rows) {
    return rows == 1 && ONE_STREAM ? 1 : MAX((INTEL ? TILE_ROWS : 4) / rows, 1);
}

void tile_run(const Tile *t, ElementType type, int rows, int panels);

// For TILE_ROWS rows and one panel, of a type that `is_widened`. The later tiles of the same
// weights can then run as FLOAT32, which leaves the vector units to the multiply-adds.
void tile_run_widening(const Tile *t, ElementType type);
