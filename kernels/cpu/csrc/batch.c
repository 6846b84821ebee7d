// Checks every index of a batch before it is used, so a caller's mistake is not a crash.
#include "batch.h"

#include "state.h"

// Table entries past the entry's end or behind its window are never read, so they may be anything.
static Status check_kv(const KvPool *pool, int window, const Batch *b, int which, int entry) {
    const int32_t *slots = b->places[which].slots;
    int first = INT32_MAX, end = 0;
    for (int t = b->offsets[entry]; t < b->offsets[entry + 1]; t++) {
        if (slots[t] < 0 || slots[t] / pool->block_size >= pool->blocks.count) return BAD_BLOCK;
        first = MIN(first, MAX(b->positions[t] + 1 - window, 0) / pool->block_size);
        end = MAX(end, b->positions[t] / pool->block_size + 1);
    }
    if (end > b->places[which].table_width) return BAD_POSITION;
    const int32_t *table = entry_table(b, which, entry);
    return has_blocks(&pool->blocks, table + first, end - first) ? OK : BAD_BLOCK;
}

static Status check_states(const Blocks *blocks, const Batch *b, int entry) {
    const Places *places = &b->places[BOUNDED];
    if (places->table_width < 2) return BAD_POSITION;
    for (int t = b->offsets[entry]; t < b->offsets[entry + 1]; t++)
        if (places->slots[t] != NO_BLOCK && !has_blocks(blocks, places->slots + t, 1))
            return BAD_BLOCK;
    int ignored = b->positions[b->offsets[entry]] == 0;  // the source, at a sequence's start
    const int32_t *table = entry_table(b, BOUNDED, entry);
    return has_blocks(blocks, table + ignored, 2 - ignored) ? OK : BAD_BLOCK;
}

static Status check_entry(const Core *core, const Batch *b, int entry) {
    for (int pool = 0; pool < POOLS && core->blocks[pool]; pool++)
        if (b->rows[entry] < 0 || b->rows[entry] >= b->places[pool].table_rows) return BAD_ROW;
    if (b->offsets[entry] == b->offsets[entry + 1]) return OK;
    for (int t = b->offsets[entry]; t < b->offsets[entry + 1]; t++) {
        if (b->tokens[t] < 0 || b->tokens[t] >= core->program.vocab_size) return BAD_TOKEN;
        if (b->positions[t] < 0 || b->positions[t] >= core->program.positions) return BAD_POSITION;
    }
    Status status = check_kv(&core->kv[PAGED], INT32_MAX, b, PAGED, entry);
    if (status != OK || !core->blocks[BOUNDED]) return status;
    if (has_states(core)) return check_states(core->blocks[BOUNDED], b, entry);
    return check_kv(&core->kv[BOUNDED], core->widest_window, b, BOUNDED, entry);
}

Status check_batch(const Core *core, const Batch *b) {
    if (b->offsets[0] != 0 || b->offsets[b->num_entries] != b->num_tokens) return BAD_LAYOUT;
    for (int entry = 0; entry < b->num_entries; entry++)
        if (b->offsets[entry] > b->offsets[entry + 1]) return BAD_LAYOUT;
    for (int i = 0; b->keep && i < b->num_kept; i++)
        if (b->keep[i] <= (i ? b->keep[i - 1] : -1) || b->keep[i] >= b->num_tokens)
            return BAD_LAYOUT;
    Status status = OK;
    for (int entry = 0; entry < b->num_entries && status == OK; entry++)
        status = check_entry(core, b, entry);
    return status;
}
