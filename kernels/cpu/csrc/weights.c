// Packs matrices into a core's memory, or finds them where another worker has packed them.
#include "weights.h"

#include "state.h"

static Matrix unplaced(const Weights *w) {
    return (Matrix){w->type, w->outputs, w->inputs, w->glu != NOT_GATED, w->biased,
                    .group = w->group, .glu = w->glu, .limit = w->limit, .four_bit = w->four_bit};
}

size_t core_packed_bytes(const Weights *w) {
    Matrix m = unplaced(w);
    return w->count * ROUND_UP(matrix_bytes(&m), CACHE_LINE);
}

const Matrix *core_pack(Core *core, const Weights *w) {
    Matrix *matrices = arena_take(&core->arena, w->count * sizeof(Matrix));
    for (int i = 0; matrices && i < w->count; i++) {
        Matrix *m = &matrices[i];
        *m = unplaced(w);
        size_t bytes = core_packed_bytes(w) / w->count;
        char *memory = w->packed ? w->packed + i * bytes : arena_take(&core->arena, bytes);
        if (!memory) return NULL;
        matrix_place(m, memory);
        if (w->values) matrix_pack(core->team, m, w, i);
    }
    core->most_inputs = MAX(core->most_inputs, w->inputs);
    return matrices;
}
