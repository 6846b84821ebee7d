// What the library exports for packing matrices. weight_bindings.py mirrors this file.
#pragma once

#include "core.h"

// How a gated matrix joins its halves, as in kernels/operations.py.
typedef enum { NOT_GATED, GLU_SILU, GLU_GELU, GLU_CLAMPED } GluKind;

typedef enum { NO_CODES, INT4, E2M1 } CodeType;

// INT4 has scales of the first three types, and E2M1 of the last two.
typedef enum { SCALE_BFLOAT16, SCALE_FLOAT16, SCALE_FLOAT32, SCALE_E4M3, SCALE_E8M0 } ScaleType;

// What a matrix in 4 bits is made of: see `FourBit` in kernels/interface.py. All 0 for any other.
typedef struct {
    int32_t codes, scale_type, has_zeros, has_order, has_row_scales;
} FourBitForm;

// Matrices to pack. The values are used up: their pages go back to the system as they are packed.
typedef struct {
    void *values;         // [count, rows, inputs]; a gated matrix has 2 * outputs rows, gates first
    const float *bias;    // [count, rows], if biased
    const float *scales;  // [count, rows, inputs / group], for a type of 8 bits
    int32_t type, group;  // type: an ElementType. A row of INT8_DOT is one group.
    int32_t count, outputs, inputs, biased;
    int32_t glu;  // a GluKind
    float limit;  // of GLU_CLAMPED
    // In 4 bits, `values` holds the codes and `scales` the row scales. `type` is the arithmetic:
    // FLOAT32, or INT8_DOT to round the inputs.
    FourBitForm four_bit;
    const void *group_scales;  // [count, rows, inputs / group]
    const uint8_t *zeros;      // the same shape
    const int32_t *order;      // [count, inputs], each a permutation
    // Where they go: `core_packed_bytes` from the start of a cache line, or NULL for the core's own
    // memory. If `values` is NULL they are there already, and no other tensor is read.
    char *packed;
} Weights;

// Gives the first of `count` matrices, which are freed with the core, or NULL without memory.
EXPORT const Matrix *core_pack(Core *core, const Weights *weights);
EXPORT size_t core_packed_bytes(const Weights *weights);

// Maps a file from the start of a huge page: over an earlier mapping at `start`, or anywhere if
// that is NULL. Gives NULL if it cannot.
EXPORT void *core_map_file(void *start, size_t bytes, int32_t file, int32_t writable);
EXPORT void core_unmap_file(void *start, size_t bytes);
// Puts whole huge pages of a mapped memory file on huge pages, as far as there are any to be had.
// Gives 0 if the system never does that.
EXPORT int32_t core_collapse_pages(void *start, size_t bytes);
