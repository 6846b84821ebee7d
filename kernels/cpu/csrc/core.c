// A core's memory: its activations and its pools.
#include <stdlib.h>

#include "pointwise.h"
#include "state.h"

#define CAP_TASK_LOGITS 8192

const char *core_instructions(void) { return VECTORS_NAME BFLOAT16_DOT_NAME INT8_DOT_NAME; }

int32_t core_has_bfloat16_dot(void) { return HAS_BFLOAT16_DOT; }

Core *core_create(const PoolShape *paged, const PoolShape *windows, const StateShape *states,
                  int32_t threads) {
    Core *core = calloc(1, sizeof *core);
    if (!core) return NULL;
    core->kv[PAGED] = kv_pool(paged);
    core->blocks[PAGED] = &core->kv[PAGED].blocks;
    if (windows) core->kv[BOUNDED] = kv_pool(windows);
    if (states) core->states = state_pool(states);
    if (windows || states)
        core->blocks[BOUNDED] = windows ? &core->kv[BOUNDED].blocks : &core->states.blocks;
    core->team = team_start(threads);
    if (core->team) core->multiplier = multiplier_create(core->team, &core->arena);
    if (core->multiplier.scratch) return core;
    core_destroy(core);
    return NULL;
}

void core_share(Core *core, const void *ledger, int32_t entry) {
    team_share(core->team, ledger, entry);
}

void core_destroy(Core *core) {
    team_stop(core->team);
    for (int pool = 0; pool < POOLS && core->blocks[pool]; pool++) {
        attention_destroy(core->attention[pool]);
        free(core->blocks[pool]->data);
    }
    arena_free(&core->arena);
    free(core->sampler_scratch);
    free(core);
}

float *core_take_rows(Core *core, int32_t width, size_t *stride) {
    Rows rows = take_rows(&core->arena, SLICE_TOKENS, width);
    *stride = rows.stride;
    return rows.data;
}

void core_matmul(Core *core, const Matrix *m, float *x, int32_t count, float *out) {
    Rows in = {x, m->inputs, m->inputs}, result = {out, m->outputs, m->outputs};
    for (int row = 0; row < count; row += SLICE_TOKENS) {
        Linear op = {m, rows_from(in, row), rows_from(result, row), false};
        matmul(&core->multiplier, op, MIN(count - row, SLICE_TOKENS), core->rounded);
    }
}

typedef struct {
    float *logits;
    int64_t count;
    float cap;
} CapJob;

static void run_cap(const void *argument, int index, int thread) {
    const CapJob *job = argument;
    int64_t first = (int64_t)index * CAP_TASK_LOGITS;
    cap_logits(job->logits + first, (int)MIN(job->count - first, CAP_TASK_LOGITS), job->cap);
}

void core_cap(Core *core, float *logits, int64_t count, float cap) {
    int tasks = (int)CEIL_DIV(count, CAP_TASK_LOGITS);
    team_run(core->team, run_cap, &(CapJob){logits, count, cap}, tasks);
}

Status core_allocate_pool(Core *core, int32_t pool, int32_t blocks) {
    return blocks_allocate(core->blocks[pool], blocks) ? OK : NO_MEMORY;
}

Status core_gather(const Core *core, int32_t pool, const int32_t *blocks, int32_t count,
                   int32_t first_head, int32_t heads, void *out) {
    if (!has_blocks(core->blocks[pool], blocks, count)) return BAD_BLOCK;
    if (!has_heads(core->blocks[pool], first_head, heads)) return BAD_HEAD;
    blocks_gather(core->blocks[pool], blocks, count, first_head, heads, out);
    return OK;
}

Status core_scatter(const Core *core, int32_t pool, const int32_t *blocks, int32_t count,
                    int32_t first_head, int32_t heads, const void *in) {
    if (!has_blocks(core->blocks[pool], blocks, count)) return BAD_BLOCK;
    if (!has_heads(core->blocks[pool], first_head, heads)) return BAD_HEAD;
    blocks_scatter(core->blocks[pool], blocks, count, first_head, heads, in);
    return OK;
}
