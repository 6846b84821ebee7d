// Builds a decoder in memory, loads its weights, and gives access to its pool.
#include "model.h"

#include <stdlib.h>

static int query_width(const Shape *s) { return s->num_heads * s->head_dim; }

static int qkv_width(const Shape *s) { return query_width(s) + 2 * s->num_kv_heads * s->head_dim; }

static bool equip(Core *core, int threads) {
    const Shape *s = &core->shape;
    core->team = team_start(threads);
    core->layers = calloc(s->num_layers, sizeof(Layer));
    if (!core->team || !core->layers) return false;
    core->residual = take_rows(&core->arena, SLICE_TOKENS, s->hidden_size);
    core->normed = take_rows(&core->arena, SLICE_TOKENS, s->hidden_size);
    core->qkv = take_rows(&core->arena, SLICE_TOKENS, qkv_width(s));
    core->attended = take_rows(&core->arena, SLICE_TOKENS, query_width(s));
    core->gated = take_rows(&core->arena, SLICE_TOKENS, s->intermediate_size);
    if (s->num_experts) core->mixture = mixture_create(core->team, &core->arena, s);
    core->attention =
        attention_create(core->team, &core->pool, s->num_heads, s->sliding_window, SLICE_TOKENS);
    return !core->arena.failed && core->attention;
}

Core *core_create(const Shape *s, const float *rope, int32_t positions, float *partial,
                  int32_t threads) {
    Core *core = calloc(1, sizeof *core);
    if (!core) return NULL;
    core->shape = *s;
    core->rope = rope;
    core->rope_positions = positions;
    core->partial = (Rows){partial, s->hidden_size};
    core->pool = (KvPool){.layers = s->num_layers, .heads = s->num_kv_heads,
                          .head_dim = s->head_dim, .block_size = s->block_size, .fp8 = s->fp8_pool};
    if (equip(core, threads)) return core;
    core_destroy(core);
    return NULL;
}

void core_destroy(Core *core) {
    team_stop(core->team);
    attention_destroy(core->attention);
    free(core->pool.data);
    arena_free(&core->arena);
    free(core->layers);
    free(core->sampler_scratch);
    free(core);
}

// Matrix `index` of a stack of them.
static Matrix load_stacked(Core *core, const Weights *w, size_t index, int outputs, int inputs,
                           bool gated) {
    Matrix m = {w->type, outputs, inputs, gated, .biased = w->bias != NULL, .group = w->group};
    char *memory = arena_take(&core->arena, matrix_bytes(&m));
    if (!memory) return m;
    size_t row = index * outputs * (gated ? 2 : 1), start = row * inputs * weight_bytes(m.type);
    matrix_place(&m, memory);
    matrix_pack(core->team, &m, (char *)w->values + start, w->bias ? w->bias + row : NULL,
                w->scales ? w->scales + row * group_count(&m) : NULL);
    discard_bytes(w->values, start);  // the pages that two matrices shared
    return m;
}

static Matrix load_matrix(Core *core, const Weights *w, int outputs, int inputs) {
    return load_stacked(core, w, 0, outputs, inputs, false);
}

static Mlp *load_mlps(Core *core, const LayerWeights *w, int count, int width) {
    int hidden = core->shape.hidden_size;
    Mlp *mlps = arena_take(&core->arena, count * sizeof(Mlp));
    for (int i = 0; mlps && i < count; i++) {
        mlps[i].gate_up = load_stacked(core, &w->gate_up, i, width, hidden, true);
        mlps[i].down = load_stacked(core, &w->down, i, hidden, width, false);
    }
    return mlps;
}

static float *load_norm(Core *core, const float *weights, int size) {
    float *copy = weights ? arena_take(&core->arena, size * sizeof(float)) : NULL;
    return copy ? memcpy(copy, weights, size * sizeof(float)) : NULL;
}

static Status load_status(const Core *core) { return core->arena.failed ? NO_MEMORY : OK; }

Status core_load_embedding(Core *core, const Weights *weights) {
    const Shape *s = &core->shape;
    core->embedding = load_matrix(core, weights, s->held_tokens, s->hidden_size);
    return load_status(core);
}

Status core_load_layer(Core *core, int32_t index, const LayerWeights *w) {
    const Shape *s = &core->shape;
    int hidden = s->hidden_size;
    Layer *layer = &core->layers[index];
    layer->attention_norm = load_norm(core, w->attention_norm, hidden);
    layer->qkv = load_matrix(core, &w->qkv, qkv_width(s), hidden);
    layer->q_norm = load_norm(core, w->q_norm, s->head_dim);
    layer->k_norm = load_norm(core, w->k_norm, s->head_dim);
    layer->out = load_matrix(core, &w->out, hidden, query_width(s));
    layer->mlp_norm = load_norm(core, w->mlp_norm, hidden);
    if (w->router.values) {
        layer->router = load_matrix(core, &w->router, s->num_experts, hidden);
        layer->mlps = load_mlps(core, w, s->num_experts, s->expert_width);
    } else {
        layer->mlps = load_mlps(core, w, 1, s->intermediate_size);
    }
    return load_status(core);
}

Status core_load_head(Core *core, const float *norm, const Weights *weights) {
    const Shape *s = &core->shape;
    core->final_norm = load_norm(core, norm, s->hidden_size);
    core->head =
        weights ? load_matrix(core, weights, s->held_tokens, s->hidden_size) : core->embedding;
    return load_status(core);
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
