// Runs a program over one step's tokens.
#include "pointwise.h"
#include "state.h"

// Attention and experts each have one working memory, which is sized for the largest of them.
Status core_load_program(Core *core, const Program *program) {
    int query_heads = 0;
    MixtureSize most = {0};
    for (const Op *op = program->ops; op < program->ops + program->count; op++) {
        if (op->kind == ATTEND)
            query_heads = MAX(query_heads, op->attend.queries.width / core->pool.head_dim);
        if (op->kind == MIX_EXPERTS) most = mixture_size_with(most, &op->mix_experts);
    }
    if (most.experts) core->mixture = mixture_create(&core->multiplier, &core->arena, most);
    core->rounded = take_rows(&core->arena, SLICE_TOKENS, rounded_width(core->most_inputs));
    if (query_heads) core->attention = attention_create(core->team, &core->pool, query_heads);
    if (core->arena.failed || (query_heads && !core->attention)) return NO_MEMORY;
    core->program = *program;
    return OK;
}

static const int32_t *entry_table(const Batch *b, int entry) {
    return b->block_tables + (size_t)b->rows[entry] * b->table_width;
}

static Status check_entry(const Core *core, const Batch *b, int entry) {
    int block_size = core->pool.block_size, blocks = 0;
    if (b->rows[entry] < 0 || b->rows[entry] >= b->table_rows) return BAD_ROW;
    for (int t = b->offsets[entry]; t < b->offsets[entry + 1]; t++) {
        if (b->tokens[t] < 0 || b->tokens[t] >= core->program.vocab_size) return BAD_TOKEN;
        if (b->positions[t] < 0 || b->positions[t] >= core->program.positions) return BAD_POSITION;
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

Status core_begin(Core *core, const Batch *batch, float *result) {
    Status status = check_batch(core, batch);
    core->step = status == OK ? (Step){.batch = *batch, .result = result} : (Step){0};
    return status;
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
        core->tokens[i] =
            (Token){b->tokens[t], b->positions[t], b->slots[t], entry_table(b, step->next_entry)};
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
        switch (op->kind) {
        case EMBED: embed_token(&op->embed, row, &core->tokens[row]); break;
        case NORM: norm_token(&op->norm, row); break;
        case ADD: add_token(&op->add, row); break;
        case WRITE_KV: write_token_kv(&op->write_kv, row, &core->tokens[row], &core->pool); break;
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
    case ADD:
    case WRITE_KV:
    case ROUTE: for_each_token(core, op); break;
    case LINEAR: matmul(&core->multiplier, op->linear, step->count, core->rounded); break;
    case ATTEND: attention_run(core->attention, &op->attend, core->tokens, step->count); break;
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
