// The decoder's forward pass over one step's tokens.
#include <math.h>

#include "model.h"

static void rms_norm(const float *in, const float *weight, int size, float eps, float *out) {
    vec squares = vec_splat(0);
    for (int i = 0; i < size; i += LANES) {
        vec x = vec_load_first(in + i, size - i, 0);
        squares = vec_fma(x, x, squares);
    }
    float scale = 1 / sqrtf(vec_total(squares) / size + eps);
    for (int i = 0; i < size; i += LANES) {
        vec x = vec_load_first(in + i, size - i, 0) * scale;
        vec_store_first(out + i, x * vec_load_first(weight + i, size - i, 0), size - i);
    }
}

// angles: `half` cosines, then their sines.
static void rotate(float *head, const float *angles, int half, float scale) {
    for (int i = 0; i < half; i += LANES) {
        int left = half - i;
        vec a = vec_load_first(head + i, left, 0), b = vec_load_first(head + half + i, left, 0);
        vec c = vec_load_first(angles + i, left, 0), s = vec_load_first(angles + half + i, left, 0);
        vec_store_first(head + i, (a * c - b * s) * scale, left);
        vec_store_first(head + half + i, (b * c + a * s) * scale, left);
    }
}

typedef struct TokenJob TokenJob;
struct TokenJob {
    void (*each)(const TokenJob *job, int token);
    const Core *core;
    int count;
    int layer;          // for place_heads
    const float *norm;  // for normalise
    Rows out;           // for normalise
    int task_tokens;
};

static void run_tokens(const void *argument, int index, int thread) {
    const TokenJob *job = argument;
    int end = MIN(job->count, (index + 1) * job->task_tokens);
    for (int token = index * job->task_tokens; token < end; token++) job->each(job, token);
}

static void for_tokens(TokenJob job) {
    Team *team = job.core->team;
    // Neighbouring tokens' keys share cache lines, so a long chunk is dealt out in groups.
    job.task_tokens = MIN(MAX(job.count / team_size(team), 4), GROUP_KEYS);
    team_run(team, run_tokens, &job, CEIL_DIV(job.count, job.task_tokens));
}

// Where a stage's result goes: onto the residual, unless the ranks must sum it first.
static Rows results(const Core *core) {
    return core->partial.data ? core->partial : core->residual;
}

static Destination destination(const Core *core) {
    return core->partial.data ? OVERWRITE : ACCUMULATE;
}

static void embed(const TokenJob *job, int token) {
    const Core *core = job->core;
    const Shape *s = &core->shape;
    int row = core->tokens[token].id - s->first_token;
    float *out = row_at(results(core), token);
    memset(row_at(core->residual, token), 0, s->hidden_size * sizeof(float));
    if (row >= 0 && row < s->held_tokens) matrix_row(&core->embedding, row, out);
    else memset(out, 0, s->hidden_size * sizeof(float));
}

// Every stage starts here, so this is where the ranks' sum joins the residual.
static void normalise(const TokenJob *job, int token) {
    const Core *core = job->core;
    int size = core->shape.hidden_size;
    float *residual = row_at(core->residual, token);
    for (int i = 0; core->partial.data && i < size; i += LANES) {
        vec sum = vec_load_first(row_at(core->partial, token) + i, size - i, 0);
        vec_store_first(residual + i, vec_load_first(residual + i, size - i, 0) + sum, size - i);
    }
    rms_norm(residual, job->norm, size, core->shape.rms_eps, row_at(job->out, token));
}

// Normalises and rotates queries and keys, and writes keys and values to the pool.
static void place_heads(const TokenJob *job, int index) {
    const Core *core = job->core;
    const Shape *s = &core->shape;
    const Layer *layer = &core->layers[job->layer];
    const Token *token = &core->tokens[index];
    int dim = s->head_dim;
    const float *angles = core->rope + (size_t)token->position * dim;
    float *head = row_at(core->qkv, index), scale = LOG2_E / sqrtf(dim);
    for (int h = 0; h < s->num_heads; h++, head += dim) {
        if (s->qk_norm) rms_norm(head, layer->q_norm, dim, s->rms_eps, head);
        rotate(head, angles, dim / 2, scale);
    }
    for (int h = 0; h < s->num_kv_heads; h++, head += dim) {
        if (s->qk_norm) rms_norm(head, layer->k_norm, dim, s->rms_eps, head);
        rotate(head, angles, dim / 2, 1);
        kv_write(&core->pool, token->slot, job->layer, h, head, head + s->num_kv_heads * dim);
    }
}

static void norm_rows(const Core *core, const float *norm, int count, Rows out) {
    for_tokens((TokenJob){normalise, core, count, .norm = norm, .out = out});
}

static void move_token(Core *core, int from, int to) {
    const Shape *s = &core->shape;
    core->tokens[to] = core->tokens[from];
    memmove(row_at(core->residual, to), row_at(core->residual, from),
            s->hidden_size * sizeof(float));
    memmove(row_at(core->qkv, to), row_at(core->qkv, from),
            s->num_heads * s->head_dim * sizeof(float));
}

static void run_attention(Core *core, int index) {
    const Layer *layer = &core->layers[index];
    Step *step = &core->step;
    norm_rows(core, layer->attention_norm, step->count, core->normed);
    matmul(core->team, &layer->qkv, core->normed, step->count, core->qkv, OVERWRITE);
    for_tokens((TokenJob){place_heads, core, step->count, .layer = index});
    if (index == core->shape.num_layers - 1) {
        // Once its last KV is written, a token that is not kept has nothing more to give.
        for (int i = 0; i < step->kept; i++) move_token(core, step->keep[i], i);
        step->count = step->kept;
        attention_plan(core->attention, core->tokens, step->count);
    }
    attention_run(core->attention, index, core->qkv, core->attended);
    matmul(core->team, &layer->out, core->attended, step->count, results(core), destination(core));
}

static void run_mlp(Core *core, int index) {
    const Layer *layer = &core->layers[index];
    int count = core->step.count;
    norm_rows(core, layer->mlp_norm, count, core->normed);
    if (layer->router.outputs) {
        mixture_run(&core->mixture, &layer->router, layer->mlps, core->normed, count, results(core),
                    destination(core));
        return;
    }
    matmul(core->team, &layer->mlps->gate_up, core->normed, count, core->gated, OVERWRITE);
    matmul(core->team, &layer->mlps->down, core->gated, count, results(core), destination(core));
}

static const int32_t *entry_table(const Batch *b, int entry) {
    return b->block_tables + (size_t)b->rows[entry] * b->table_width;
}

static Status check_entry(const Core *core, const Batch *b, int entry) {
    int block_size = core->shape.block_size, blocks = 0;
    if (b->rows[entry] < 0 || b->rows[entry] >= b->table_rows) return BAD_ROW;
    for (int t = b->offsets[entry]; t < b->offsets[entry + 1]; t++) {
        if (b->tokens[t] < 0 || b->tokens[t] >= core->shape.vocab_size) return BAD_TOKEN;
        if (b->positions[t] < 0 || b->positions[t] >= core->rope_positions) return BAD_POSITION;
        if (b->slots[t] < 0 || b->slots[t] / block_size >= core->pool.blocks) return BAD_BLOCK;
        blocks = MAX(blocks, b->positions[t] / block_size + 1);
    }
    if (blocks > b->table_width) return BAD_POSITION;
    return kv_has_blocks(&core->pool, entry_table(b, entry), blocks) ? OK : BAD_BLOCK;
}

// Every index is checked before it is used, so a caller's mistake is an error and not a crash.
static Status check_batch(const Core *core, const Batch *b) {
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

Status core_begin(Core *core, const Batch *batch, float *hidden) {
    Status status = check_batch(core, batch);
    core->step = status == OK ? (Step){.batch = *batch, .hidden = hidden} : (Step){0};
    return status;
}

static void start_slice(Core *core) {
    Step *step = &core->step;
    const Batch *b = &step->batch;
    int left = b->num_tokens - step->next_token;
    step->count = MIN(left, ROUND_UP(CEIL_DIV(left, CEIL_DIV(left, SLICE_TOKENS)), 48));
    step->kept = 0;
    for (int i = 0; i < step->count; i++) {
        int t = step->next_token++;
        while (t >= b->offsets[step->next_entry + 1]) step->next_entry++;
        core->tokens[i] =
            (Token){b->tokens[t], b->positions[t], b->slots[t], entry_table(b, step->next_entry)};
        if (step->next_kept < b->num_kept && (!b->keep || b->keep[step->next_kept] == t)) {
            step->keep[step->kept++] = i;
            step->next_kept++;
        }
    }
    attention_plan(core->attention, core->tokens, step->count);
    for_tokens((TokenJob){embed, core, .count = step->count});
}

static void end_slice(Core *core) {
    Step *step = &core->step;
    size_t size = core->shape.hidden_size;
    norm_rows(core, core->final_norm, step->kept, (Rows){step->hidden, size});
    if (step->kept) step->hidden += step->kept * size;
    step->stage = step->count = 0;
}

// A slice's stages are the embedding, each layer's attention and MLP, and the final norm.
int32_t core_advance(Core *core) {
    Step *step = &core->step;
    while (step->stage || step->next_token < step->batch.num_tokens) {
        int stage = step->stage++, layer = (stage - 1) / 2;
        if (stage == 0) start_slice(core);
        else if (layer == core->shape.num_layers) end_slice(core);
        else if (stage % 2) run_attention(core, layer);
        else run_mlp(core, layer);
        if (core->partial.data && step->count) return step->count;
    }
    return 0;
}

void core_logits(Core *core, float *hidden, int32_t count, float *logits) {
    const Shape *s = &core->shape;
    matmul(core->team, &core->head, (Rows){hidden, s->hidden_size}, count,
           (Rows){logits, s->held_tokens}, OVERWRITE);
}
