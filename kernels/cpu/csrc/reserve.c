// Large buffers, on huge pages where the system has them.
#include "reserve.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "simd.h"
#include "weights.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define ARENA_BUFFER_BYTES (32 * HUGE_PAGE)
#define COLLAPSE 25  // Linux's MADV_COLLAPSE, which C libraries before 2023 do not name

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

void *core_map_file(void *start, size_t bytes, int32_t file, int32_t writable) {
    if (!start) {
        char *room = mmap(NULL, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (room == MAP_FAILED) return NULL;
        size_t before = -(uintptr_t)room % HUGE_PAGE;
        if (before) munmap(room, before);
        munmap(room + before + bytes, HUGE_PAGE - before);
        start = room + before;
    }
    int access = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    return mmap(start, bytes, access, MAP_SHARED | MAP_FIXED, file, 0) == start ? start : NULL;
}

void core_unmap_file(void *start, size_t bytes) { munmap(start, bytes); }

int32_t core_collapse_pages(void *start, size_t bytes) {
    // Linux passes over a range that has no page yet. A read gives a memory file one.
    for (size_t at = 0; at < bytes; at += HUGE_PAGE) (void)((volatile char *)start)[at];
    return !madvise(start, bytes, COLLAPSE) || errno != EINVAL;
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
