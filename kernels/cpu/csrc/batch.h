// Checks every index of a batch before it is used, so a caller's mistake is not a crash.
#pragma once

#include "core.h"
#include "simd.h"

INLINE const int32_t *entry_table(const Batch *b, int pool, int entry) {
    const Places *places = &b->places[pool];
    return places->tables + (size_t)b->rows[entry] * places->table_width;
}

Status check_batch(const Core *core, const Batch *b);
