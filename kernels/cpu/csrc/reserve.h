// Large buffers, on huge pages where the system has them.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Aligned to a cache line or better, and backed only when first written. Release it with `free`.
void *reserve_bytes(size_t bytes);

// Gives the whole pages among these bytes back to the system. Their contents are lost.
void discard_bytes(void *start, size_t bytes);

// Hands out pieces of a few large buffers, so that small pieces lie on huge pages too.
typedef struct {
    char *buffer;  // the newest, which starts with a pointer to the one before
    size_t used, size;
    bool failed;  // some piece was NULL
} Arena;

// Aligned to a cache line. Gives NULL without memory.
void *arena_take(Arena *arena, size_t bytes);
void arena_free(Arena *arena);
