// Large buffers, on huge pages where the system has them.
#pragma once

#include <stddef.h>

// Aligned to a cache line, not initialised, and not backed until touched. Release it with free().
void *reserve_bytes(size_t bytes);
