// Packs weights into panels, and reads single rows back.
#include "matrix.h"

#include "reserve.h"

#define ROUND_BYTES (1 << 20)  // what each thread packs before its source is discarded

// Of a float for every column, as the bias has, and each group's scales.
static size_t column_bytes(const Matrix *m) {
    return ROUND_UP((size_t)panel_count(m) * TILE_COLS * sizeof(float), CACHE_LINE);
}

size_t matrix_bytes(const Matrix *m) {
    return column_bytes(m) * (m->biased + group_count(m)) + panel_count(m) * panel_bytes(m);
}

void matrix_place(Matrix *m, char *memory) {
    m->bias = (float *)memory;
    m->scales = (float *)(memory + column_bytes(m) * m->biased);
    m->panels = (char *)m->scales + column_bytes(m) * group_count(m);
}

// Where a panel keeps a column among one input's weights: the inverse of `widen`.
static int column_place(WeightType type, int column) {
    int vectors = type == BFLOAT16 ? 2 : type == INT8 ? INT8_INTERLEAVED : 1;
    int index = column / LANES;
    return ROUND_DOWN(index, vectors) * LANES + column % LANES * vectors + index % vectors;
}

// The row of the unpacked weights that a panel's column holds, or -1 for padding.
static int source_row(const Matrix *m, int panel, int column) {
    int width = panel_outputs(m), output = panel * width + column % width;
    return output < m->outputs ? column / width * m->outputs + output : -1;
}

typedef struct {
    const Matrix *matrix;
    const char *weights;
    const float *bias, *scales;
    int first_panel;
} Packing;

INLINE void pack_column(char *to, const char *from, size_t inputs, size_t size) {
    for (size_t k = 0; k < inputs; k++) memcpy(to + k * TILE_COLS * size, from + k * size, size);
}

static float *column_scales(const Matrix *m, int panel, int column) {
    return m->scales + (size_t)panel * group_count(m) * TILE_COLS + column;
}

static void pack_panel(const void *job, int index, int thread) {
    const Packing *packing = job;
    int panel = packing->first_panel + index;
    const Matrix *m = packing->matrix;
    size_t size = weight_bytes(m->type), groups = group_count(m);
    float unit = m->type == FLOAT8 ? FP8_UNIT : INT8_UNIT;
    char *packed = m->panels + panel * panel_bytes(m);
    memset(packed, 0, panel_bytes(m));
    for (int column = 0; column < TILE_COLS; column++) {
        int row = source_row(m, panel, column);
        if (m->biased) m->bias[panel * TILE_COLS + column] = row >= 0 ? packing->bias[row] : 0;
        float *scales = column_scales(m, panel, column);
        for (size_t g = 0; g < groups; g++)
            scales[g * TILE_COLS] = row >= 0 ? packing->scales[row * groups + g] * unit : 0;
        if (row < 0) continue;
        char *to = packed + column_place(m->type, column) * size;
        const char *from = packing->weights + row * size * m->inputs;
        if (size == 1) pack_column(to, from, m->inputs, 1);
        else if (size == 2) pack_column(to, from, m->inputs, 2);
        else pack_column(to, from, m->inputs, 4);
    }
}

void matrix_pack(Team *team, const Matrix *m, void *weights, const float *bias,
                 const float *scales) {
    int panels = panel_count(m), round = CEIL_DIV(ROUND_BYTES, panel_bytes(m)) * team_size(team);
    size_t row_bytes = (size_t)m->inputs * weight_bytes(m->type);
    for (int first = 0; first < panels; first += round) {
        Packing packing = {m, weights, bias, scales, first};
        team_run(team, pack_panel, &packing, MIN(round, panels - first));
        size_t done = MIN((first + round) * panel_outputs(m), m->outputs) * row_bytes;
        discard_bytes(weights, done);
        if (m->gated) discard_bytes((char *)weights + m->outputs * row_bytes, done);
    }
}

void matrix_row(const Matrix *m, int output, float *out) {
    const char *weights = m->panels + output / TILE_COLS * panel_bytes(m);
    size_t step = TILE_COLS * weight_bytes(m->type);
    int column = output % TILE_COLS;
    for (int k = 0; k < m->inputs; k++)
        out[k] = widen(m->type, weights + k * step, column / LANES)[column % LANES];
    const float *scales = column_scales(m, output / TILE_COLS, column);
    for (int g = 0; g < group_count(m); g++)
        for (int k = g * m->group; k < (g + 1) * m->group; k++) out[k] *= scales[g * TILE_COLS];
}
