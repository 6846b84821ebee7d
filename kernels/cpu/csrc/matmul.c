// Cuts matmuls into blocks that stay in cache, shares them among threads, and finishes their sums.
//
// An output is one chain of multiply-adds in one lane, from its bias through the inputs in order.
// In 8 bits each group of weights is such a chain from 0, and their scaled sums are one from the
// bias. In 4 bits the chain's links are widened weights, or the exact sums of blocks of rounded
// inputs. Tiles, blocks and threads only decide when the links of a chain are computed.
#include "matmul.h"

#include "activations.h"
#include "four_bit.h"

// A task takes a block of rows through a few panels, a chunk of steps at a time. The chunk of its
// rows and one of a panel then stay in the L2 cache, however many inputs there are.
#define BLOCK_ROWS 96
#define CHUNK_STEPS 768
#define L1_CHUNK_STEPS 64
#define CACHED_ROWS_BYTES (256 << 10)  // whole rows up to this size stay there between tasks
#define FOUR_BIT_CHUNK_INPUTS 2048  // for rounded inputs
#define BLOCK_PANELS 8
#define TASKS_PER_THREAD 8
#define PAGE_BYTES 4096
#define LEAST_WIDENED_TILES 8  // with fewer, storing the widened weights costs what it saves

static const PanelRow ZEROS[TILE_ROWS];

typedef struct Scratch {
    PanelRow widened[CHUNK_STEPS];
    // For each panel and row: the chain so far, and in 8 bits the finished groups' total.
    PanelRow sums[BLOCK_PANELS * BLOCK_ROWS], totals[BLOCK_PANELS * BLOCK_ROWS];
} Scratch;

Multiplier multiplier_create(Team *team, Arena *arena) {
    return (Multiplier){team, arena_take(arena, team_size(team) * sizeof(Scratch))};
}

typedef struct {
    const Matmul *matmul;
    Scratch *scratch;
    int row, rows;
    int panel, panels;  // far apart, so that consecutive tasks carry on the same streams of reads
    int step, end;      // the chunk
    int group;          // the group of scales that it lies in
    bool starts_group, ends_group, last;
} Block;

// The matrix's number for a block's panel.
static int panel_at(const Block *b, int index) {
    return b->panel + index * b->matmul->column_blocks;
}

static const char *chunk_at(const Matrix *m, int panel, int step) {
    return m->panels + panel * panel_bytes(m) + step * step_bytes(m->type);
}

INLINE vec bias_of(const Matrix *m, int panel, int v) {
    return m->biased ? vec_load(m->bias + panel * TILE_COLS + v * LANES) : vec_splat(0);
}

INLINE vec at_most(vec x, float limit) { return vec_select(x > limit, vec_splat(limit), x); }

INLINE vec join_halves(GluKind glu, float limit, vec gate, vec up) {
    if (glu == GLU_SILU) return vec_silu(gate) * up;
    if (glu == GLU_GELU) return vec_gelu(gate) * up;
    gate = at_most(gate, limit);
    return vec_gated(gate, gate * 1.702f) * (1 - at_most(-at_most(up, limit), limit));
}

static void write_rows(const Linear *op, PanelRow *sums, int panel, int row, int rows) {
    const Matrix *m = op->matrix;
    const GluKind glu = m->glu;
    const float limit = m->limit;
    const bool accumulate = op->accumulate;
    int column = panel * panel_outputs(m), left = MIN(panel_outputs(m), m->outputs - column);
    for (int v = 0; left > 0; v++, column += LANES, left -= LANES) {
        for (int r = 0; r < rows; r++) {
            float *to = row_at(op->out, row + r) + column;
            vec y = sums[r][v];
            if (glu) y = join_halves(glu, limit, y, sums[r][v + TILE_VECS / 2]);
            vec_store_first(to, accumulate ? y + vec_load_first(to, left, 0) : y, left);
        }
    }
}

// Here and below, `index` and `row` count a block's panels and rows.
static void start_from_bias(const Block *b, int index, int row, int rows) {
    PanelRow *sums = b->scratch->sums + index * b->rows + row;
    const Matrix *m = b->matmul->op.matrix;
    UNROLL for (int v = 0; v < TILE_VECS; v++)
        for (int r = 0; r < rows; r++) sums[r][v] = bias_of(m, panel_at(b, index), v);
}

static void fetch_outputs(const Block *b, int index, int row, int rows) {
    const Linear *op = &b->matmul->op;
    int width = panel_outputs(op->matrix);
    for (int r = b->row + row; r < b->row + row + rows; r++)
        for (int i = 0; i < width; i += CACHE_LINE / sizeof(float))
            __builtin_prefetch(row_at(op->out, r) + panel_at(b, index) * width + i, 1);
}

static void fetch_scales(const Block *b, int index) {
    const float *scales = group_scales(b->matmul->op.matrix, panel_at(b, index), b->group);
    for (int i = 0; i < TILE_COLS; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(scales + i);
}

static void finish_group(const Block *b, int index, int row, int rows) {
    const Matrix *m = b->matmul->op.matrix;
    const int panel = panel_at(b, index), group = b->group;
    PanelRow *sums = b->scratch->sums + index * b->rows + row;
    if (is_scaled(m->type)) {
        PanelRow *totals = b->scratch->totals + index * b->rows + row;
        PanelRow *out = b->last ? sums : totals;
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            vec scale = vec_load(group_scales(m, panel, group) + v * LANES);
            vec bias = bias_of(m, panel, v);
            for (int r = 0; r < rows; r++)
                out[r][v] = vec_fma(sums[r][v], scale, group ? totals[r][v] : bias);
        }
    }
    if (b->last) write_rows(&b->matmul->op, sums, panel, b->row + row, rows);
}

// Runs the chunk for `panels` panels from `index`. Several fit in a tile only with all the rows.
static void run_chunk(const Block *b, int index, int panels) {
    const Matmul *p = b->matmul;
    const Matrix *m = p->op.matrix;
    int tiles = CEIL_DIV(b->rows, tile_rows(m->type));
    bool widen = is_widened(m->type) && tiles >= LEAST_WIDENED_TILES;
    bool from_bias = b->starts_group && m->biased && !is_scaled(m->type);
    size_t first_input = b->step;
    if (m->type == INT8_DOT) first_input = b->step / (INT8_GROUP / 4) * sizeof(Int8Group) / 4;
    Tile t = {.steps = b->end - b->step, .weights = chunk_at(m, panel_at(b, index), b->step),
              .panels_apart = p->column_blocks * panel_bytes(m), .widened = b->scratch->widened};
    // Each tile fetches its part of the next chunk, so memory works while the core does.
    t.ahead = index + 1 < b->panels ? t.weights + t.panels_apart : chunk_at(m, b->panel, b->end);
    t.ahead_bytes = CEIL_DIV(step_bytes(m->type), tiles);
    for (int i = index; is_scaled(m->type) && i < index + panels; i++) fetch_scales(b, i);
    for (int row = 0; tiles > 0; tiles--, t.ahead += t.ahead_bytes * t.steps) {
        int rows = widen && !row ? TILE_ROWS : (b->rows - row) / tiles;
        for (int r = 0, at = b->row + row; r < rows; r++, at++)
            t.in[r] = row_at(p->op.x, p->picks ? p->picks[at] : at) + first_input;
        t.sums = b->scratch->sums + index * b->rows + row;
        t.start = b->starts_group && !from_bias ? ZEROS : t.sums;
        for (int i = index; i < index + panels; i++) {
            if (from_bias) start_from_bias(b, i, row, rows);
            if (b->last) fetch_outputs(b, i, row, rows);
        }
        if (widen && !row) tile_run_widening(&t, m->type);
        else tile_run(&t, widen ? FLOAT32 : m->type, rows, panels);
        if (widen) t.weights = (const char *)t.widened;
        for (int i = index; b->ends_group && i < index + panels; i++) finish_group(b, i, row, rows);
        row += rows;
    }
}

static bool takes_blocks(const Matrix *m) { return is_four_bit(m) && m->type == INT8_DOT; }

static int most_tile_rows(const Matrix *m) {
    return takes_blocks(m) ? FOUR_BIT_TILE_ROWS : tile_rows(m->type);
}

static int most_tile_panels(const Matrix *m, int rows) {
    return takes_blocks(m) ? four_bit_tile_panels(rows) : tile_panels(rows);
}

static void finish_four_bit(const Block *b, int index, int row, int rows) {
    const Matrix *m = b->matmul->op.matrix;
    const int panel = panel_at(b, index);
    PanelRow *sums = b->scratch->sums + index * b->rows + row;
    for (int v = 0; (m->biased || m->four_bit.has_row_scales) && v < TILE_VECS; v++) {
        vec scale = vec_splat(1), bias = bias_of(m, panel, v);
        if (m->four_bit.has_row_scales) scale = vec_load(group_scales(m, panel, 0) + v * LANES);
        for (int r = 0; r < rows; r++) sums[r][v] = vec_fma(sums[r][v], scale, bias);
    }
    write_rows(&b->matmul->op, sums, panel, b->row + row, rows);
}

// As `run_chunk`, with a block whose steps are inputs. For float32, the chunk is widened first.
static void run_four_bit_chunk(const Block *b, int index, int panels) {
    const Matmul *p = b->matmul;
    const Matrix *m = p->op.matrix;
    const int inputs = b->end - b->step, panel = panel_at(b, index);
    int tiles = CEIL_DIV(b->rows, most_tile_rows(m));
    Tile t = {.weights = group_at(m, panel, b->step)};
    t.panels_apart = group_at(m, p->column_blocks, 0) - m->panels;
    t.ahead = index + 1 < b->panels ? t.weights + t.panels_apart : group_at(m, b->panel, b->end);
    size_t first_input = b->step;
    if (takes_blocks(m)) {
        t.steps = inputs / WORD_CODES;
        first_input = b->step / block_inputs(m) * block_bytes(block_inputs(m)) / sizeof(float);
    } else {
        for (int i = 0; i < panels; i++)
            four_bit_widen(m, panel_at(b, index + i), b->step, b->end,
                           b->scratch->widened + i * inputs);
        t.steps = inputs;
        t.weights = (const char *)b->scratch->widened;
        t.panels_apart = inputs * sizeof(PanelRow);
    }
    t.ahead_bytes = CEIL_DIV(group_bytes(m) * inputs, m->group * t.steps * tiles);
    for (int row = 0; tiles > 0; tiles--, t.ahead += t.ahead_bytes * t.steps) {
        int rows = (b->rows - row) / tiles;
        for (int r = 0, at = b->row + row; r < rows; r++, at++)
            t.in[r] = row_at(p->op.x, p->picks ? p->picks[at] : at) + first_input;
        t.sums = b->scratch->sums + index * b->rows + row;
        t.start = b->step ? t.sums : ZEROS;
        for (int i = index; b->last && i < index + panels; i++) fetch_outputs(b, i, row, rows);
        if (takes_blocks(m)) four_bit_tile_run(&t, m, rows, panels);
        else tile_run(&t, FLOAT32, rows, panels);
        for (int i = index; b->last && i < index + panels; i++) finish_four_bit(b, i, row, rows);
        row += rows;
    }
}

static void run_four_bit_block(Block *b) {
    const Matrix *m = b->matmul->op.matrix;
    int together = most_tile_panels(m, b->rows);
    int chunk = ROUND_DOWN(CHUNK_STEPS / 2 / together, WORD_CODES);  // widened, it stays in L1
    if (takes_blocks(m)) {
        int chunks = b->rows > FOUR_BIT_TILE_ROWS ? CEIL_DIV(m->inputs, FOUR_BIT_CHUNK_INPUTS) : 1;
        chunk = ROUND_UP(CEIL_DIV(m->inputs, chunks), m->group);
    }
    for (; b->step < m->inputs; b->step = b->end) {
        b->end = MIN(b->step + chunk, m->inputs);
        b->last = b->end == m->inputs;
        for (int i = 0; i < b->panels; i += together)
            run_four_bit_chunk(b, i, MIN(together, b->panels - i));
    }
}

// Row blocks start on whole tiles, so only the last has short ones.
static int first_row(const Matmul *p, int block) {
    int rows = most_tile_rows(p->op.matrix);
    return MIN(p->count, CEIL_DIV(p->count, rows) * block / p->row_blocks * rows);
}

// A few tiles of int8 wait on memory. On Intel's cores they wait less if a chunk stays in L1.
static int chunk_steps(ElementType type, int rows) {
    bool few_tiles = rows > TILE_ROWS && rows < BLOCK_ROWS / 2;
    return INTEL && type == INT8_DOT && few_tiles ? L1_CHUNK_STEPS : CHUNK_STEPS;
}

static void run_block(const Matmul *p, int index, Scratch *scratch) {
    const Matrix *m = p->op.matrix;
    int row_block = index / p->column_blocks, steps = step_count(m);
    Block b = {p, scratch, first_row(p, row_block), .panel = index % p->column_blocks};
    b.rows = first_row(p, row_block + 1) - b.row;
    b.panels = CEIL_DIV(panel_count(m) - b.panel, p->column_blocks);
    if (is_four_bit(m)) {
        run_four_bit_block(&b);
        return;
    }
    int group_steps = steps / MAX(group_count(m), 1), together = tile_panels(b.rows);
    int chunks = CEIL_DIV(group_steps, chunk_steps(m->type, b.rows));
    int chunk = ROUND_UP(CEIL_DIV(group_steps, chunks), INT8_GROUP / 4);
    for (; b.step < steps; b.step = b.end, b.group += b.ends_group) {
        b.end = MIN(b.step + chunk, (b.group + 1) * group_steps);
        b.starts_group = b.step == b.group * group_steps;
        b.ends_group = b.end == (b.group + 1) * group_steps;
        b.last = b.end == steps;
        for (int i = 0; i < b.panels; i += together) run_chunk(&b, i, MIN(together, b.panels - i));
    }
}

typedef struct {
    const Matmul *matmuls;
    int count;
    Scratch *scratch;
} Job;

static void run_task(const void *argument, int index, int thread) {
    const Job *job = argument;
    int low = 0;
    for (int high = job->count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (job->matmuls[middle].first_task <= index) low = middle;
        else high = middle;
    }
    run_block(&job->matmuls[low], index - job->matmuls[low].first_task, job->scratch + thread);
}

// Rows that do not stay in cache are worth taking through more panels, while tasks are plenty.
static int block_panels(const Matmul *p, int threads) {
    const Matrix *m = p->op.matrix;
    size_t rows_bytes = CEIL_DIV(p->count, p->row_blocks) * sizeof(float) * step_count(m);
    int plenty = panel_count(m) * p->row_blocks / (threads * TASKS_PER_THREAD);
    int panels = rows_bytes > CACHED_ROWS_BYTES ? MIN(plenty, BLOCK_PANELS) : 1;
    return MAX(panels, most_tile_panels(m, p->count));
}

// On Zen 3, streams of 4-bit codes that lie a whole number of pages apart are read a tenth slower.
static bool streams_collide(const Matmul *p, int column_blocks) {
    const Matrix *m = p->op.matrix;
    if (!takes_blocks(m) || four_bit_tile_panels(p->count) == 1) return false;
    return (group_at(m, column_blocks, 0) - m->panels) % PAGE_BYTES == 0;
}

void matmul_many(const Multiplier *multiplier, Matmul *matmuls, int count) {
    int tasks = 0, threads = CEIL_DIV(team_size(multiplier->team), MAX(count, 1));
    for (Matmul *p = matmuls; p < matmuls + count; p++) {
        int panels = panel_count(p->op.matrix);
        p->first_task = tasks;
        p->row_blocks = CEIL_DIV(p->count, BLOCK_ROWS);
        if (!p->count) continue;
        int columns = ROUND_UP(CEIL_DIV(panels, block_panels(p, threads)), threads);
        p->column_blocks = MIN(columns + streams_collide(p, columns), panels);
        tasks += p->row_blocks * p->column_blocks;
    }
    team_run(multiplier->team, run_task, &(Job){matmuls, count, multiplier->scratch}, tasks);
}

void matmul(const Multiplier *multiplier, Linear op, int count, Rows room) {
    op.x = round_inputs(multiplier->team, op.matrix, op.x, count, room);
    matmul_many(multiplier, &(Matmul){op, .count = count}, 1);
}
