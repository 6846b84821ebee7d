// Builds a decoder in memory, loads its weights, and gives access to its pool.
#include "model.h"

#include <stdlib.h>

#include "reserve.h"

// Hands out one allocation in pieces. Without memory, it only adds up their sizes.
typedef struct {
    char *memory;
    size_t used;
} Arena;

static void *take(Arena *arena, size_t bytes) {
    size_t start = arena->used;
    arena->used += ROUND_UP(bytes, CACHE_LINE);
    return arena->memory ? arena->memory + start : NULL;
}

static float *take_floats(Arena *arena, size_t count) { return take(arena, count * sizeof(float)); }

static Matrix take_matrix(Arena *arena, const Shape *s, int outputs, int inputs, bool gated) {
    Matrix m = {.type = s->weight_type, .outputs = outputs, .inputs = inputs, .gated = gated};
    char *memory = take(arena, matrix_bytes(&m));
    if (memory) matrix_place(&m, memory);
    return m;
}

// Rows are an odd number of cache lines apart, so a tile's rows fall in different cache sets.
static Rows take_rows(Arena *arena, size_t width) {
    size_t line = CACHE_LINE / sizeof(float), stride = (CEIL_DIV(width, line) | 1) * line;
    return (Rows){take_floats(arena, SLICE_TOKENS * stride), stride};
}

static void lay_out(Core *core, Arena *arena) {
    const Shape *s = &core->shape;
    int hidden = s->hidden_size, queries = s->num_heads * s->head_dim;
    int qkv = queries + 2 * s->num_kv_heads * s->head_dim;
    core->embedding = take_matrix(arena, s, s->vocab_size, hidden, false);
    for (Layer *layer = core->layers; layer < core->layers + s->num_layers; layer++) {
        layer->attention_norm = take_floats(arena, hidden);
        layer->qkv = take_matrix(arena, s, qkv, hidden, false);
        layer->q_norm = take_floats(arena, s->head_dim);
        layer->k_norm = take_floats(arena, s->head_dim);
        layer->out = take_matrix(arena, s, hidden, queries, false);
        layer->mlp_norm = take_floats(arena, hidden);
        layer->gate_up = take_matrix(arena, s, s->intermediate_size, hidden, true);
        layer->down = take_matrix(arena, s, hidden, s->intermediate_size, false);
    }
    core->final_norm = take_floats(arena, hidden);
    core->head =
        s->tied_embeddings ? core->embedding : take_matrix(arena, s, s->vocab_size, hidden, false);
    core->residual = take_rows(arena, hidden);
    core->normed = take_rows(arena, hidden);
    core->qkv = take_rows(arena, qkv);
    core->attended = take_rows(arena, queries);
    core->gated = take_rows(arena, s->intermediate_size);
}

static bool equip(Core *core, int threads) {
    core->team = team_start(threads);
    core->layers = calloc(core->shape.num_layers, sizeof(Layer));
    if (!core->team || !core->layers) return false;
    Arena sizes = {0};
    lay_out(core, &sizes);
    core->arena = reserve_bytes(sizes.used);
    lay_out(core, &(Arena){core->arena, 0});
    core->attention =
        attention_create(core->team, &core->pool, core->shape.num_heads, SLICE_TOKENS);
    return core->arena && core->attention;
}

Core *core_create(const Shape *s, const float *rope, int32_t positions, int32_t threads) {
    Core *core = calloc(1, sizeof *core);
    if (!core) return NULL;
    core->shape = *s;
    core->rope = rope;
    core->rope_positions = positions;
    core->pool = (KvPool){.layers = s->num_layers, .heads = s->num_kv_heads,
                          .head_dim = s->head_dim, .block_size = s->block_size};
    if (equip(core, threads)) return core;
    core_destroy(core);
    return NULL;
}

void core_destroy(Core *core) {
    team_stop(core->team);
    attention_destroy(core->attention);
    free(core->pool.data);
    free(core->arena);
    free(core->layers);
    free(core->sampler_scratch);
    free(core);
}

void core_load_embedding(Core *core, const void *weights) {
    matrix_pack(core->team, &core->embedding, weights, NULL);
}

void core_load_layer(Core *core, int32_t index, const LayerWeights *w) {
    const Shape *s = &core->shape;
    Layer *layer = &core->layers[index];
    matrix_pack(core->team, &layer->qkv, w->qkv, w->qkv_bias);
    matrix_pack(core->team, &layer->out, w->out, w->out_bias);
    matrix_pack(core->team, &layer->gate_up, w->gate_up, w->gate_up_bias);
    matrix_pack(core->team, &layer->down, w->down, w->down_bias);
    memcpy(layer->attention_norm, w->attention_norm, s->hidden_size * sizeof(float));
    memcpy(layer->mlp_norm, w->mlp_norm, s->hidden_size * sizeof(float));
    if (s->qk_norm) {
        memcpy(layer->q_norm, w->q_norm, s->head_dim * sizeof(float));
        memcpy(layer->k_norm, w->k_norm, s->head_dim * sizeof(float));
    }
}

void core_load_head(Core *core, const float *norm, const void *weights) {
    memcpy(core->final_norm, norm, core->shape.hidden_size * sizeof(float));
    if (weights) matrix_pack(core->team, &core->head, weights, NULL);
}

Status core_allocate_pool(Core *core, int32_t blocks) {
    return kv_allocate(&core->pool, blocks) ? OK : NO_MEMORY;
}

Status core_gather(const Core *core, const int32_t *blocks, int32_t count, void *out) {
    if (!kv_has_blocks(&core->pool, blocks, count)) return BAD_BLOCK;
    kv_gather(&core->pool, blocks, count, out);
    return OK;
}

Status core_scatter(const Core *core, const int32_t *blocks, int32_t count, const void *in) {
    if (!kv_has_blocks(&core->pool, blocks, count)) return BAD_BLOCK;
    kv_scatter(&core->pool, blocks, count, in);
    return OK;
}
