// Large buffers, on huge pages where the system has them.
#include "reserve.h"

#include <stdlib.h>
#include <sys/mman.h>

#define HUGE_PAGE ((size_t)2 << 20)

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
