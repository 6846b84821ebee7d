// Packs weights into panels, and reads single rows back.
#include "matrix.h"

#include "four_bit.h"
#include "reserve.h"

#define ROUND_BYTES (1 << 20)  // what each thread packs before its source is discarded

// Of a float for every column, as the bias has, and each group's scales.
static size_t column_bytes(const Matrix *m) {
    return ROUND_UP((size_t)panel_count(m) * TILE_COLS * sizeof(float), CACHE_LINE);
}

static size_t order_bytes(const Matrix *m) {
    return m->four_bit.has_order * ROUND_UP(m->inputs * sizeof(int32_t), CACHE_LINE);
}

static size_t any_panel_bytes(const Matrix *m) {
    return is_four_bit(m) ? m->inputs / m->group * group_bytes(m) : panel_bytes(m);
}

size_t matrix_bytes(const Matrix *m) {
    size_t vectors = order_bytes(m) + column_bytes(m) * (m->biased + group_count(m));
    return vectors + panel_count(m) * any_panel_bytes(m);
}

void matrix_place(Matrix *m, char *memory) {
    m->order = (int32_t *)memory;
    memory += order_bytes(m);
    m->bias = (float *)memory;
    m->scales = (float *)(memory + column_bytes(m) * m->biased);
    m->panels = (char *)m->scales + column_bytes(m) * group_count(m);
}

// Where a panel keeps a column among one step's weights: the inverse of `load_weights`.
static int column_place(ElementType type, int column) {
    int vectors = type == BFLOAT16 ? 2 : type == INT8 ? INT8_INTERLEAVED : 1;
    int index = column / LANES;
    int place = ROUND_DOWN(index, vectors) * LANES + column % LANES * vectors + index % vectors;
    return place * step_inputs(type);
}

// How many elements past its column's place an input's weight lies. A step of INT8_DOT takes an
// input from each quarter of a group, so that `quantize_row` moves nothing across lanes.
INLINE size_t input_place(ElementType type, size_t k) {
    const size_t quarter = INT8_GROUP / 4, in_group = k % INT8_GROUP;
    if (type == INT8_DOT) return (k - in_group + k % quarter * 4) * TILE_COLS + in_group / quarter;
    return type == BFLOAT16_DOT ? k / 2 * 2 * TILE_COLS + k % 2 : k * TILE_COLS;
}

// The row of the unpacked weights that a panel's column holds, or -1 for padding.
static int source_row(const Matrix *m, int panel, int column) {
    int width = panel_outputs(m), output = panel * width + column % width;
    return output < m->outputs ? column / width * m->outputs + output : -1;
}

typedef struct {
    const Matrix *matrix;
    const Weights *from;
    int first_row, first_panel;  // the matrix's in its stack, and the first task's in the matrix
} Packing;

INLINE void pack_column(char *to, const char *from, size_t inputs, ElementType type) {
    const size_t size = element_bytes(type);
    for (size_t k = 0; k < inputs; k++) {
        if (type == INT8_DOT) to[input_place(type, k)] = (char)(from[k] + INT8_OFFSET);
        else memcpy(to + input_place(type, k) * size, from + k * size, size);
    }
}

static void pack_values(const Matrix *m, int panel, const int *rows, const char *values) {
    size_t size = element_bytes(m->type);
    char *packed = m->panels + panel * panel_bytes(m);
    memset(packed, m->type == INT8_DOT ? INT8_OFFSET : 0, panel_bytes(m));
    for (int column = 0; column < TILE_COLS; column++) {
        if (rows[column] < 0) continue;
        char *to = packed + column_place(m->type, column) * size;
        const char *from = values + rows[column] * size * m->inputs;
        if (m->type == INT8_DOT) pack_column(to, from, m->inputs, INT8_DOT);
        else if (m->type == BFLOAT16_DOT) pack_column(to, from, m->inputs, BFLOAT16_DOT);
        else if (size == 1) pack_column(to, from, m->inputs, INT8);
        else if (size == 2) pack_column(to, from, m->inputs, FLOAT16);
        else pack_column(to, from, m->inputs, FLOAT32);
    }
}

static void pack_panel(const void *job, int index, int thread) {
    const Packing *packing = job;
    const Matrix *m = packing->matrix;
    const Weights *from = packing->from;
    int panel = packing->first_panel + index, rows[TILE_COLS];
    size_t groups = group_count(m);
    float unit = m->type == FLOAT8 ? FP8_UNIT : m->type == INT8 ? INT8_UNIT : 1;
    for (int column = 0; column < TILE_COLS; column++) {
        int row = source_row(m, panel, column);
        rows[column] = row = row < 0 ? row : packing->first_row + row;
        if (m->biased) m->bias[panel * TILE_COLS + column] = row >= 0 ? from->bias[row] : 0;
        float *scales = group_scales(m, panel, 0) + column;
        for (size_t g = 0; g < groups; g++)
            scales[g * TILE_COLS] = row >= 0 ? from->scales[row * groups + g] * unit : 0;
    }
    if (is_four_bit(m)) four_bit_pack_panel(m, panel, rows, from);
    else pack_values(m, panel, rows, from->values);
}

void matrix_pack(Team *team, const Matrix *m, const Weights *from, int index) {
    int panels = panel_count(m), first_row = index * m->outputs * (m->gated ? 2 : 1);
    int round = CEIL_DIV(ROUND_BYTES, any_panel_bytes(m)) * team_size(team);
    size_t inputs = m->inputs;
    size_t row_bytes = is_four_bit(m) ? inputs / 2 : inputs * element_bytes(m->type);
    char *values = (char *)from->values + first_row * row_bytes;
    if (m->four_bit.has_order)
        memcpy(m->order, from->order + index * inputs, inputs * sizeof(int32_t));
    for (int first = 0; first < panels; first += round) {
        Packing packing = {m, from, first_row, first};
        team_run(team, pack_panel, &packing, MIN(round, panels - first));
        size_t done = MIN((first + round) * panel_outputs(m), m->outputs) * row_bytes;
        discard_bytes(values, done);
        if (m->gated) discard_bytes(values + m->outputs * row_bytes, done);
    }
    discard_bytes(from->values, first_row * row_bytes);  // the pages that two matrices shared
}

static float weight_at(ElementType type, const char *panel, int column, int input) {
    size_t place = input_place(type, input) + column * step_inputs(type);
    if (type == INT8_DOT) return (int8_t)(panel[place] - INT8_OFFSET);
    if (type == BFLOAT16_DOT) return ((vec)((uvec){((const uint16_t *)panel)[place]} << 16))[0];
    return load_weights(type, panel + input * step_bytes(type), column / LANES)[column % LANES];
}

void matrix_row(const Matrix *m, int output, float *out) {
    if (is_four_bit(m)) {
        four_bit_row(m, output, out);
        return;
    }
    int panel = output / TILE_COLS, column = output % TILE_COLS;
    for (int k = 0; k < m->inputs; k++)
        out[k] = weight_at(m->type, m->panels + panel * panel_bytes(m), column, k);
    for (int g = 0; g < group_count(m); g++)
        for (int k = g * m->group; k < (g + 1) * m->group; k++)
            out[k] *= group_scales(m, panel, g)[column];
}
