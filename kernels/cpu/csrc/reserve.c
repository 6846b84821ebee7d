// Large buffers, on huge pages where the system has them.
#include "reserve.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "simd.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define ARENA_BUFFER_BYTES (32 * HUGE_PAGE)

void *reserve_bytes(size_t bytes) {
    void *memory;
    size_t alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : 128;
    if (posix_memalign(&memory, alignment, bytes ? bytes : 1)) return NULL;
#ifdef MADV_HUGEPAGE
    // A step streams every weight once, so on small pages it misses the TLB every 4 KB.
    if (bytes >= HUGE_PAGE) madvise(memory, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return memory;
}

void discard_bytes(void *start, size_t bytes) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t first = ROUND_UP((uintptr_t)start, page);
    uintptr_t end = ((uintptr_t)start + bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

void *arena_take(Arena *arena, size_t bytes) {
    bytes = ROUND_UP(bytes, CACHE_LINE);
    if (!arena->buffer || bytes > arena->size - arena->used) {
        size_t size = MAX(CACHE_LINE + bytes, ARENA_BUFFER_BYTES);
        char *buffer = reserve_bytes(size);
        if (!buffer) {
            arena->failed = true;
            return NULL;
        }
        *(char **)buffer = arena->buffer;
        *arena = (Arena){buffer, CACHE_LINE, size, arena->failed};
    }
    arena->used += bytes;
    return arena->buffer + arena->used - bytes;
}

void arena_free(Arena *arena) {
    for (char *buffer = arena->buffer, *before; buffer; buffer = before) {
        before = *(char **)buffer;
        free(buffer);
    }
}
