// What each worker on a host wants of its cores, in memory that they all map.
//
// kernels/cpu/ledger.py writes it. A worker writes only its own entry, so there is no lock.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define LEDGER_PREFILLING 1
#define LEDGER_CLAIM_SHIFT 2
#define LEDGER_CLAIM_MASK 0x3fff
#define LEDGER_TIME_SHIFT 16

// An entry is one word: two flags, the threads claimed, and the millisecond of the monotonic clock
// at which it lapses, so that a worker that dies or freezes holds no core.
typedef struct Ledger {
    _Atomic uint64_t count;  // of the entries that have ever been used
    _Atomic uint64_t entries[];
} Ledger;

// The threads that a worker may run: its claim, or else its part of the unclaimed cores.
static inline int ledger_share(const Ledger *ledger, int own, int cores, int64_t now_ns) {
    uint64_t count = atomic_load(&ledger->count), now_ms = (uint64_t)now_ns / 1000000;
    int unclaimed = cores, claimers = 0, takers = 1, place = 0;
    for (int i = 0; i < (int)count; i++) {
        uint64_t entry = atomic_load_explicit(&ledger->entries[i], memory_order_relaxed);
        if (entry >> LEDGER_TIME_SHIFT <= now_ms) continue;
        int claimed = entry >> LEDGER_CLAIM_SHIFT & LEDGER_CLAIM_MASK;
        if (i == own) {
            if (claimed) return claimed < cores ? claimed : cores;
        } else if (claimed) {
            unclaimed -= claimed;
            claimers++;
        } else if (entry & LEDGER_PREFILLING) {
            takers++;
            place += i < own;
        }
    }
    // A lone claimer pauses between its steps. Several may never all pause at once.
    if (unclaimed <= 0) return claimers > 1;
    int share = unclaimed / takers + (place < unclaimed % takers);
    return share ? share : 1;  // the system shares a core among them, so that none starves
}
