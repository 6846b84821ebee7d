// A core's memory: its activations and its pool.
#include <stdlib.h>

#include "state.h"

const char *core_instructions(void) { return VECTORS_NAME BFLOAT16_DOT_NAME INT8_DOT_NAME; }

int32_t core_has_bfloat16_dot(void) { return HAS_BFLOAT16_DOT; }

Core *core_create(const PoolShape *shape, int32_t threads) {
    Core *core = calloc(1, sizeof *core);
    if (!core) return NULL;
    core->pool = (KvPool){.caches = shape->caches, .heads = shape->kv_heads, .type = shape->type,
                          .head_dim = shape->head_dim, .block_size = shape->block_size};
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
    attention_destroy(core->attention);
    free(core->pool.data);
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

Status core_allocate_pool(Core *core, int32_t blocks) {
    return kv_allocate(&core->pool, blocks) ? OK : NO_MEMORY;
}

Status core_gather(const Core *core, const int32_t *blocks, int32_t count, int32_t first_head,
                   int32_t heads, void *out) {
    if (!kv_has_blocks(&core->pool, blocks, count)) return BAD_BLOCK;
    if (!kv_has_heads(&core->pool, first_head, heads)) return BAD_HEAD;
    kv_gather(&core->pool, blocks, count, first_head, heads, out);
    return OK;
}

Status core_scatter(const Core *core, const int32_t *blocks, int32_t count, int32_t first_head,
                    int32_t heads, const void *in) {
    if (!kv_has_blocks(&core->pool, blocks, count)) return BAD_BLOCK;
    if (!kv_has_heads(&core->pool, first_head, heads)) return BAD_HEAD;
    kv_scatter(&core->pool, blocks, count, first_head, heads, in);
    return OK;
}
