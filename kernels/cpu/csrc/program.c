// Runs a program over one step's tokens.
#include "batch.h"
#include "head_linear.h"
#include "heads.h"
#include "pointwise.h"
#include "state.h"

// Operations of one kind share a working memory, which is sized for the largest of them.
Status core_load_program(Core *core, const Program *program) {
    int query_widths[POOLS] = {0};
    MixtureSize most = {0};
    size_t head_bytes = 0;
    core->widest_window = 1;
    for (const Op *op = program->ops; op < program->ops + program->count; op++) {
        if (op->kind == MIX_EXPERTS) most = mixture_size_with(most, &op->mix_experts);
        if (op->kind == HEAD_LINEAR)
            head_bytes = MAX(head_bytes, head_linear_bytes(&op->head_linear));
        if (op->kind != ATTEND) continue;
        int pool = op->attend.pool;
        query_widths[pool] = MAX(query_widths[pool], op->attend.queries.width);
        if (pool == BOUNDED) core->widest_window = MAX(core->widest_window, window_of(&op->attend));
    }
    if (most.experts) core->mixture = mixture_create(&core->multiplier, &core->arena, most);
    core->rounded = take_rows(&core->arena, SLICE_TOKENS, rounded_width(core->most_inputs));
    core->head_room = arena_take(&core->arena, head_bytes);
    if (core->arena.failed) return NO_MEMORY;
    for (int pool = 0; pool < POOLS; pool++) {
        if (!query_widths[pool]) continue;
        const KvPool *kv = &core->kv[pool];
        core->attention[pool] = attention_create(core->team, kv, query_widths[pool] / kv->head_dim);
        if (!core->attention[pool]) return NO_MEMORY;
    }
    core->program = *program;
    return OK;
}

Status core_begin(Core *core, const Batch *batch, float *result) {
    Status status = check_batch(core, batch);
    core->step = status == OK ? (Step){.batch = *batch, .result = result} : (Step){0};
    return status;
}

// Token t of the batch, for the slice that starts at `slice_start`.
static Token describe_token(const Core *core, int entry, int t, int slice_start) {
    const Batch *b = &core->step.batch;
    Token token = {.id = b->tokens[t], .position = b->positions[t], .entry = entry};
    for (int pool = 0; pool < POOLS && core->blocks[pool]; pool++) {
        token.slots[pool] = b->places[pool].slots[t];
        token.tables[pool] = entry_table(b, pool, entry);
    }
    if (!has_states(core)) return token;
    // An entry that an earlier slice began goes on from its destination.
    if (b->offsets[entry] < slice_start) token.source = token.tables[BOUNDED][1];
    else token.source = b->positions[b->offsets[entry]] ? token.tables[BOUNDED][0] : NO_BLOCK;
    return token;
}

static void start_slice(Core *core) {
    Step *step = &core->step;
    const Batch *b = &step->batch;
    int left = b->num_tokens - step->next_token;
    step->count = MIN(left, ROUND_UP(CEIL_DIV(left, CEIL_DIV(left, SLICE_TOKENS)), 48));
    step->kept = step->next_op = 0;
    for (int i = 0; i < step->count; i++) {
        int t = step->next_token++;
        while (t >= b->offsets[step->next_entry + 1]) step->next_entry++;
        core->tokens[i] = describe_token(core, step->next_entry, t, t - i);
        if (step->next_kept < b->num_kept && (!b->keep || b->keep[step->next_kept] == t)) {
            step->keep[step->kept++] = i;
            step->next_kept++;
        }
    }
}

typedef struct {
    const Core *core;
    const Op *op;
    int task_tokens;
} TokenJob;

static void run_tokens(const void *argument, int index, int thread) {
    const TokenJob *job = argument;
    const Core *core = job->core;
    const Op *op = job->op;
    int end = MIN(core->step.count, (index + 1) * job->task_tokens);
    for (int row = index * job->task_tokens; row < end; row++) {
        const Token *token = &core->tokens[row];
        switch (op->kind) {
        case EMBED: embed_token(&op->embed, row, token); break;
        case NORM: norm_token(&op->norm, row); break;
        case SCALE: scale_token(&op->scale, row); break;
        case GATE: gate_token(&op->gate, row); break;
        case ADD: add_token(&op->add, row); break;
        case MEAN_SQUARES: mean_squares_token(&op->mean_squares, row); break;
        case NORM_QK: norm_qk_token(&op->norm_qk, row); break;
        case WRITE_KV: write_token_kv(&op->write_kv, row, token, core->kv); break;
        case ROTATE_QUERIES: rotate_token_queries(&op->rotate_queries, row, token); break;
        case WRITE_LATENT: write_token_latent(&op->write_latent, row, token, core->kv); break;
        case ROUTE: route_token(&op->route, row); break;
        }
    }
}

static void for_each_token(const Core *core, const Op *op) {
    int count = core->step.count;
    // Neighbouring tokens' keys share cache lines, so a long chunk is dealt out in groups.
    TokenJob job = {core, op, MIN(MAX(count / team_size(core->team), 4), GROUP_KEYS)};
    team_run(core->team, run_tokens, &job, CEIL_DIV(count, job.task_tokens));
}

static void keep_rows(const Step *step, Rows rows) {
    for (int i = 0; i < step->kept; i++)
        memmove(row_at(rows, i), row_at(rows, step->keep[i]), rows.width * sizeof(float));
}

static void keep_tokens(Step *step, Token *tokens) {
    for (int i = 0; i < step->kept; i++) tokens[i] = tokens[step->keep[i]];
    step->count = step->kept;
}

static void output(Step *step, Rows rows) {
    for (int i = 0; i < step->count; i++, step->result += rows.width)
        memcpy(step->result, row_at(rows, i), rows.width * sizeof(float));
}

static void run_op(Core *core, const Op *op) {
    Step *step = &core->step;
    switch ((OpKind)op->kind) {
    case EMBED:
    case NORM:
    case SCALE:
    case GATE:
    case ADD:
    case MEAN_SQUARES:
    case NORM_QK:
    case WRITE_KV:
    case ROTATE_QUERIES:
    case WRITE_LATENT:
    case ROUTE: for_each_token(core, op); break;
    case LINEAR: matmul(&core->multiplier, op->linear, step->count, core->rounded); break;
    case HEAD_LINEAR:
        head_linear_run(&core->multiplier, &op->head_linear, step->count, core->head_room);
        break;
    case ATTEND:
        attention_run(core->attention[op->attend.pool], &op->attend, core->tokens, step->count);
        break;
    case DELTA_RULE:
        delta_run(core->team, &core->states, &op->delta_rule, core->tokens, step->count);
        break;
    case MIX_EXPERTS: mixture_run(&core->mixture, &op->mix_experts, step->count); break;
    case KEEP_ROWS: keep_rows(step, op->rows); break;
    case KEEP_TOKENS: keep_tokens(step, core->tokens); break;
    case OUTPUT: output(step, op->rows); break;
    case ALL_REDUCE: break;
    }
}

// A slice ends with the program, or as soon as it has no token left.
int32_t core_advance(Core *core, int32_t *index) {
    Step *step = &core->step;
    for (;;) {
        if (!step->count || step->next_op == core->program.count) {
            if (step->next_token == step->batch.num_tokens) return 0;
            start_slice(core);
        }
        const Op *op = &core->program.ops[*index = step->next_op++];
        if (op->kind == ALL_REDUCE) return step->count;
        run_op(core, op);
    }
}
