// Matmuls of float32 rows with a packed matrix.
//
// An output is one chain of multiply-adds in one lane, from its bias through the inputs in order.
// In 8 bits each group of inputs is such a chain from 0, and their scaled sums are one from the
// bias. Tiles, blocks and threads only decide when the links of that chain are computed.
#include "matmul.h"

// A task takes as many rows as will stay in the L2 cache, within these limits.
#define BLOCK_BYTES (256 << 10)
#define LEAST_BLOCK_TILES 4
#define MOST_BLOCK_TILES 16

#define MOST_PANELS 4
#define MOST_VECS (MOST_PANELS * TILE_VECS)
#define STREAM_AHEAD_BYTES 3072

// On AMD's cores with AVX-512, one row is fastest as one stream that is fetched as non-temporal.
#if defined(__SSE4A__) && defined(__AVX512F__)
#define ONE_STREAM true
#else
#define ONE_STREAM false
#endif
#define ONE_STREAM_AHEAD_BYTES 6144

static const float NO_BIAS[TILE_COLS];

// A few rows by one or more panels.
typedef struct {
    const float *in[TILE_ROWS];
    size_t inputs, group, groups;
    const char *weights;
    const float *bias, *scales;
    bool biased;  // if not, all panels share zeros: given a branch, clang keeps sums in memory
    size_t spacing;  // in panels, from one to the next
    // Fetched into the cache meanwhile, moving on by `ahead_step` bytes with every input.
    const char *ahead;
    size_t ahead_step;
    vec sums[TILE_ROWS][MOST_VECS];
} Tile;

INLINE void add_input(const Tile *t, vec sums[][MOST_VECS], const char *weights, size_t k,
                      WeightType type, int rows, int panels) {
    const size_t apart = t->spacing * t->inputs * TILE_COLS * weight_bytes(type);
    UNROLL for (int p = 0; p < panels; p++) {
        vec w[TILE_VECS];
        UNROLL for (int v = 0; v < TILE_VECS; v++) w[v] = widen(type, weights + p * apart, v);
        UNROLL for (int r = 0; r < rows; r++) {
            vec x = vec_splat(t->in[r][k]), *sum = &sums[r][p * TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++) sum[v] = vec_fma(x, w[v], sum[v]);
        }
    }
}

// Vector v of a tile's bias or scales, of which each panel has `rows` rows.
INLINE vec load_columns(const Tile *t, const float *floats, size_t rows, int v) {
    size_t panel = v / TILE_VECS * t->spacing;
    return vec_load(floats + panel * rows * TILE_COLS + v % TILE_VECS * LANES);
}

#define EACH_SUM \
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < panels * TILE_VECS; v++)

INLINE void add_inputs(const Tile *t, vec sums[][MOST_VECS], size_t k, size_t end, WeightType type,
                       int rows, int panels) {
    const size_t step = TILE_COLS * weight_bytes(type);
    const size_t apart = t->spacing * t->inputs * step;
    // Several streams need help only if they move slowly, by no more than a line for each input.
    const size_t fetched = panels == 1 || step <= CACHE_LINE ? step : 0;
    const char *weights = t->weights + k * step, *ahead = t->ahead + k * t->ahead_step;
    for (; k < end; k++, weights += step, ahead += t->ahead_step) {
        UNROLL for (int p = 0; p < panels; p++) {
            const char *wanted = panels == 1 ? ahead : weights + p * apart + STREAM_AHEAD_BYTES;
            UNROLL for (size_t line = 0; line < fetched; line += CACHE_LINE) {
                if (ONE_STREAM && rows == 1)
                    __builtin_prefetch(weights + ONE_STREAM_AHEAD_BYTES + line, 0, 0);
                else __builtin_prefetch(wanted + line, 0, 2);
            }
        }
        add_input(t, sums, weights, k, type, rows, panels);
    }
}

INLINE void run_tile(Tile *t, WeightType type, int rows, int panels) {
    vec sums[TILE_ROWS][MOST_VECS];
    if (!is_scaled(type)) {
        EACH_SUM sums[r][v] = load_columns(t, t->bias, t->biased, v);
        add_inputs(t, sums, 0, t->inputs, type, rows, panels);
        EACH_SUM t->sums[r][v] = sums[r][v];
        return;
    }
    EACH_SUM t->sums[r][v] = load_columns(t, t->bias, t->biased, v);
    for (size_t g = 0; g < t->groups; g++) {
        EACH_SUM sums[r][v] = vec_splat(0);
        add_inputs(t, sums, g * t->group, (g + 1) * t->group, type, rows, panels);
        const float *scales = t->scales + g * TILE_COLS;
        EACH_SUM t->sums[r][v] =
            vec_fma(sums[r][v], load_columns(t, scales, t->groups, v), t->sums[r][v]);
    }
}

// Few rows wait on memory, which is faster when read in several places at once.
static int widest_tile(int rows) {
    return rows == 1 && !ONE_STREAM ? MOST_PANELS : rows == 2 ? 2 : 1;
}

INLINE void run_typed(Tile *t, WeightType type, int rows, int panels) {
#define SHAPE(r, p) case r * 8 + p: run_tile(t, type, r, p); break;
    switch (rows * 8 + panels) {
        SHAPE(1, 1) SHAPE(1, 2) SHAPE(1, 3) SHAPE(1, 4)
        SHAPE(2, 1) SHAPE(2, 2)
        SHAPE(3, 1) SHAPE(4, 1) SHAPE(5, 1) SHAPE(6, 1)
    }
}

__attribute__((noinline)) static void run(Tile *t, WeightType type, int rows, int panels) {
    switch (type) {
    case BFLOAT16: run_typed(t, BFLOAT16, rows, panels); break;
    case FLOAT16: run_typed(t, FLOAT16, rows, panels); break;
    case FLOAT32: run_typed(t, FLOAT32, rows, panels); break;
    case INT8: run_typed(t, INT8, rows, panels); break;
    case FLOAT8: run_typed(t, FLOAT8, rows, panels); break;
    }
}

INLINE vec silu(vec x) {
    vec small = vec_exp2((vec)((uvec)x | 0x80000000) * LOG2_E);  // exp(-|x|) cannot overflow
    return vec_select(x < 0, x * small, x) / (small + 1);
}

// Finishes the tile's panel `index`, which is the matrix's `panel`, into the rows from `row`.
static void write_panel(const Matmul *p, const Tile *t, int index, int panel, int row, int rows) {
    const Matrix *m = p->op.matrix;
    const bool gated = m->gated, accumulate = p->op.accumulate;
    int column = panel * panel_outputs(m), left = MIN(panel_outputs(m), m->outputs - column);
    for (int v = index * TILE_VECS; left > 0; v++, column += LANES, left -= LANES) {
        for (int r = 0; r < rows; r++) {
            float *to = row_at(p->op.out, row + r) + column;
            vec y = gated ? silu(t->sums[r][v]) * t->sums[r][v + TILE_VECS / 2] : t->sums[r][v];
            vec_store_first(to, accumulate ? y + vec_load_first(to, left, 0) : y, left);
        }
    }
}

// Row blocks start on whole tiles, so only the last has short ones.
static int first_row(const Matmul *p, int block) {
    return MIN(p->count, CEIL_DIV(p->count, TILE_ROWS) * block / p->row_blocks * TILE_ROWS);
}

// A task's panels are far apart, so that consecutive tasks carry on the same streams of reads.
static void run_block(const Matmul *p, int index) {
    const Matrix *m = p->op.matrix;
    int block = index / p->column_blocks, panel = index % p->column_blocks;
    int row = first_row(p, block), end = first_row(p, block + 1);
    int tiles = CEIL_DIV(end - row, TILE_ROWS);
    int panels = CEIL_DIV(panel_count(m) - panel, p->column_blocks);
    Tile t;
    t.inputs = m->inputs;
    t.weights = m->panels + panel * panel_bytes(m);
    t.biased = m->biased;
    t.bias = m->biased ? m->bias + panel * TILE_COLS : NO_BIAS;
    t.group = m->group;
    t.groups = group_count(m);
    t.scales = m->scales + panel * t.groups * TILE_COLS;
    t.spacing = p->column_blocks;
    // Each tile fetches its part of the next panel, so memory works while the core does.
    t.ahead = t.weights + panel_bytes(m);
    t.ahead_step = CEIL_DIV(TILE_COLS * weight_bytes(m->type), tiles);
    for (; tiles > 0; tiles--, t.ahead += t.ahead_step * t.inputs) {
        int rows = (end - row) / tiles;
        for (int r = row; r < row + rows; r++)
            for (int i = 0; i < panel_outputs(m); i += CACHE_LINE / sizeof(float))
                __builtin_prefetch(row_at(p->op.out, r) + panel * panel_outputs(m) + i, 1);
        for (int r = 0; r < rows; r++)
            t.in[r] = row_at(p->op.x, p->picks ? p->picks[row + r] : row + r);
        run(&t, m->type, rows, panels);
        for (int i = 0; i < panels; i++) write_panel(p, &t, i, panel + i * t.spacing, row, rows);
        row += rows;
    }
}

typedef struct {
    const Matmul *matmuls;
    int count;
} Job;

static void run_task(const void *argument, int index, int thread) {
    const Job *job = argument;
    int low = 0;
    for (int high = job->count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (job->matmuls[middle].first_task <= index) low = middle;
        else high = middle;
    }
    run_block(&job->matmuls[low], index - job->matmuls[low].first_task);
}

void matmul_many(Team *team, Matmul *matmuls, int count) {
    int tasks = 0;
    for (Matmul *p = matmuls; p < matmuls + count; p++) {
        int tiles = BLOCK_BYTES / (p->op.matrix->inputs * (int)sizeof(float) * TILE_ROWS);
        int rows = MIN(MAX(tiles, LEAST_BLOCK_TILES), MOST_BLOCK_TILES) * TILE_ROWS;
        int panels = panel_count(p->op.matrix), threads = CEIL_DIV(team_size(team), count);
        int columns = ROUND_UP(CEIL_DIV(panels, widest_tile(p->count)), threads);
        p->first_task = tasks;
        p->row_blocks = CEIL_DIV(p->count, rows);
        p->column_blocks = MIN(columns, panels);
        tasks += p->row_blocks * p->column_blocks;
    }
    team_run(team, run_task, &(Job){matmuls, count}, tasks);
}

void matmul(Team *team, const Linear *op, int count) {
    matmul_many(team, &(Matmul){*op, .count = count}, 1);
}
