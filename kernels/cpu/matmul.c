// Products of float32 rows with a packed matrix.
//
// An output is one chain of multiply-adds in one lane, from its bias through the inputs in order.
// Tiles, blocks and threads only decide when the links of that chain are computed.
#include "matmul.h"

#define BLOCK_ROWS 96               // the most rows in a task
#define BLOCK_BYTES (256 << 10)     // a task's rows should stay in the L2 cache
#define BLOCK_INPUTS 1024           // and a stretch of a panel near the L1 cache
#define TASK_VECS 4
#define TASK_PANELS (TASK_VECS / TILE_VECS)
#define TASK_COLS (TASK_VECS * LANES)
#define STREAM_AHEAD 1024           // bytes

// A few rows by one or more panels, over a stretch of the inputs.
typedef struct {
    Rows in;
    const char *weights;
    size_t panel_bytes;
    int inputs;
    float *sums;  // [rows, TASK_COLS], read and written
    // Fetched into the cache meanwhile, moving on by `ahead_step` bytes with every other input.
    const char *ahead;
    size_t ahead_step;
} Tile;

INLINE void add_input(const Tile *t, vec sums[][TASK_VECS], const char *weights, size_t k,
                      WeightType type, int rows, int vecs) {
    vec w[TASK_VECS];
    UNROLL for (int v = 0; v < vecs; v++)
        w[v] = widen(type, weights + v / TILE_VECS * t->panel_bytes, v % TILE_VECS);
    UNROLL for (int r = 0; r < rows; r++) {
        vec x = vec_splat(row_at(t->in, r)[k]);
        UNROLL for (int v = 0; v < vecs; v++) sums[r][v] = vec_fma(x, w[v], sums[r][v]);
    }
}

INLINE void run_tile(const Tile *t, WeightType type, int rows, int vecs) {
    const size_t step = TILE_COLS * weight_bytes(type), inputs = t->inputs;
    const char *weights = t->weights, *ahead = t->ahead;
    vec sums[TILE_ROWS][TASK_VECS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++)
            sums[r][v] = vec_load(t->sums + r * TASK_COLS + v * LANES);
    size_t k = 0;
    for (; k + 2 <= inputs; k += 2, weights += 2 * step, ahead += t->ahead_step) {
        UNROLL for (int panel = 0; panel < vecs / TILE_VECS; panel++)
            UNROLL for (size_t line = 0; line < 2 * step; line += CACHE_LINE)
                __builtin_prefetch(ahead + panel * t->panel_bytes + line, 0, 2);
        add_input(t, sums, weights, k, type, rows, vecs);
        add_input(t, sums, weights + step, k + 1, type, rows, vecs);
    }
    if (k < inputs) add_input(t, sums, weights, k, type, rows, vecs);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++)
            vec_store(t->sums + r * TASK_COLS + v * LANES, sums[r][v]);
}

// With so few rows, one panel has too few chains to hide the latency of a multiply-add.
#define WIDE_ROWS 2

INLINE void run_typed(const Tile *t, WeightType type, int rows, bool wide) {
    switch (wide ? -rows : rows) {
    case -2: run_tile(t, type, 2, TASK_VECS); break;
    case -1: run_tile(t, type, 1, TASK_VECS); break;
    case 1: run_tile(t, type, 1, TILE_VECS); break;
    case 2: run_tile(t, type, 2, TILE_VECS); break;
    case 3: run_tile(t, type, 3, TILE_VECS); break;
    case 4: run_tile(t, type, 4, TILE_VECS); break;
    case 5: run_tile(t, type, 5, TILE_VECS); break;
    case 6: run_tile(t, type, 6, TILE_VECS); break;
    }
}

__attribute__((noinline)) static void run(const Tile *t, WeightType type, int rows, bool wide) {
    switch (type) {
    case BFLOAT16: run_typed(t, BFLOAT16, rows, wide); break;
    case FLOAT16: run_typed(t, FLOAT16, rows, wide); break;
    case FLOAT32: run_typed(t, FLOAT32, rows, wide); break;
    }
}

// Adds the products of `count` rows with `panels` panels to sums: [count, TASK_COLS].
static void multiply(const Matrix *m, int first_panel, int panels, Rows in, int count,
                     float *sums) {
    size_t step = TILE_COLS * weight_bytes(m->type);
    int tiles = CEIL_DIV(count, TILE_ROWS);
    bool wide = count <= WIDE_ROWS && panels == TASK_PANELS;
    Tile t = {.panel_bytes = panel_bytes(m), .inputs = m->inputs, .ahead_step = 2 * step / tiles};
    for (int panel = 0; panel < panels; panel += wide ? panels : 1) {
        t.weights = m->panels + (first_panel + panel) * t.panel_bytes;
        for (int tile = 0, row = 0; tile < tiles; tile++) {
            int rows = (count - row) / (tiles - tile);
            t.in = (Rows){row_at(in, row), in.stride};
            t.sums = sums + row * TASK_COLS + panel * TILE_COLS;
            // Each tile fetches its part of the next panel, so memory works while the core does.
            t.ahead = tiles == 1 ? t.weights + STREAM_AHEAD
                                 : t.weights + t.panel_bytes + t.panel_bytes / tiles * tile;
            run(&t, m->type, rows, wide);
            row += rows;
        }
    }
}

INLINE vec silu(vec x) {
    vec small = vec_exp2((vec)((uvec)x | 0x80000000) * LOG2_E);  // exp(-|x|) cannot overflow
    return vec_select(x < 0, x * small, x) / (small + 1);
}

typedef struct {
    const Matrix *matrix;
    Rows in, out;
    int count;
    Destination destination;
    int row_blocks, column_blocks;
} Product;

static void write_row(const Product *p, const float *sums, float *out, int outputs) {
    for (int i = 0; i < outputs; i += LANES) {
        vec y;
        if (p->matrix->gated) {
            const float *gate = sums + i + i / (TILE_COLS / 2) * (TILE_COLS / 2);
            y = silu(vec_load(gate)) * vec_load(gate + TILE_COLS / 2);
        } else {
            y = vec_load(sums + i);
        }
        if (p->destination == ACCUMULATE) y += vec_load_first(out + i, outputs - i, 0);
        vec_store_first(out + i, y, outputs - i);
    }
}

// Row blocks start on whole tiles, so only the last has short ones.
static int first_row(const Product *p, int block) {
    return MIN(p->count, CEIL_DIV(p->count, TILE_ROWS) * block / p->row_blocks * TILE_ROWS);
}

static void run_block(const void *job, int index, int thread) {
    const Product *p = job;
    const Matrix *m = p->matrix;
    int block = index / p->column_blocks, panel = index % p->column_blocks * TASK_PANELS;
    int row = first_row(p, block), count = first_row(p, block + 1) - row;
    int panels = MIN(TASK_PANELS, panel_count(m) - panel);
    int column = panel * panel_outputs(m);
    int outputs = MIN(panels * panel_outputs(m), m->outputs - column);

    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * TASK_COLS];
    for (int r = 0; r < count; r++)
        for (int i = 0; i < panels * TILE_COLS; i += LANES)
            vec_store(sums + r * TASK_COLS + i, vec_load(m->bias + panel * TILE_COLS + i));
    multiply(m, panel, panels, (Rows){row_at(p->in, row), p->in.stride}, count, sums);
    for (int r = 0; r < count; r++)
        write_row(p, sums + r * TASK_COLS, row_at(p->out, row + r) + column, outputs);
}

void matmul(Team *team, const Matrix *m, Rows in, int count, Rows out, Destination destination) {
    int tiles = BLOCK_BYTES / (m->inputs * (int)sizeof(float) * TILE_ROWS);
    int rows = MIN(MAX(tiles, 4) * TILE_ROWS, BLOCK_ROWS);
    Product p = {m, in, out, count, destination, CEIL_DIV(count, rows),
                 CEIL_DIV(panel_count(m), TASK_PANELS)};
    team_run(team, run_block, &p, p.row_blocks * p.column_blocks);
}
