// Runs the core without Python, for emulators and sanitizers.
//
// For each weight type, it fails unless chunks, threads and block sizes leave the logits the same
// bits. It writes logits and sampled tokens to stdout as float32, to compare between builds.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum { VOCAB = 131, HIDDEN = 37, MLP = 75, HEADS = 6, KV_HEADS = 2, DIM = 22, LAYERS = 2 };
enum { TOKENS = 300, QKV = (HEADS + 2 * KV_HEADS) * DIM, MOST_WEIGHTS = QKV * HIDDEN };

static uint32_t draw(uint32_t *state) { return (*state = *state * 1664525 + 1013904223) >> 8; }

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
}

// Random signs and fractions, with sizes from 1/8 to 1/4.
static void *random_weights(int type, uint32_t *state) {
    size_t size = type == 2 ? 4 : 2;
    char *weights = malloc(MOST_WEIGHTS * size);
    for (int i = 0; i < MOST_WEIGHTS; i++) {
        uint32_t bits = draw(state);
        uint32_t by_type[] = {0x3e00 | (bits & 0x807f), 0x3000 | (bits & 0x83ff),
                              0x3e000000 | (bits << 8 & 0x807fffff)};
        memcpy(weights + i * size, &by_type[type], size);
    }
    return weights;
}

static Weights random_matrix(int type, const float *bias, uint32_t *state) {
    return (Weights){random_weights(type, state), bias, type};
}

static Core *build(int type, int block_size, int threads, const float *rope) {
    Shape shape = {VOCAB, 0, VOCAB, HIDDEN, MLP, LAYERS, HEADS, KV_HEADS, DIM, block_size, 1, 1e-5f};
    Core *core = core_create(&shape, rope, TOKENS, NULL, threads);
    require(core != NULL, "create");
    uint32_t state = 1;
    float norm[HIDDEN], *bias = random_weights(2, &state);
    for (int i = 0; i < HIDDEN; i++) norm[i] = 1 + bias[i];
    for (int layer = 0; layer < LAYERS; layer++) {
        Weights w[4];
        for (int i = 0; i < 4; i++) w[i] = random_matrix(type, bias, &state);
        LayerWeights weights = {w[0], w[1], w[2], w[3], norm, norm, norm, norm};
        require(core_load_layer(core, layer, &weights) == OK, "load a layer");
        for (int i = 0; i < 4; i++) free(w[i].values);
    }
    Weights embedding = random_matrix(type, NULL, &state);
    require(core_load_embedding(core, &embedding) == OK, "load the embedding");
    require(core_load_head(core, norm, NULL) == OK, "load the head");
    free(embedding.values);
    free(bias);
    return core;
}

// Fills the pool with NaN, and gives a table that runs through it backwards.
static void prepare_pool(Core *core, int blocks, int block_size, int32_t *table) {
    require(core_allocate_pool(core, blocks) == OK, "allocate");
    size_t bytes = (size_t)blocks * LAYERS * KV_HEADS * block_size * DIM * 2 * sizeof(float);
    void *nans = memset(malloc(bytes), 0xff, bytes);
    for (int i = 0; i < blocks; i++) table[i] = blocks - 1 - i;
    require(core_scatter(core, table, blocks, 0, KV_HEADS, nans) == OK, "scatter");
    free(nans);
}

static void sample(Core *core, const float *logits, float *out) {
    int32_t rows[TOKENS], positions[TOKENS], chosen[TOKENS];
    for (int t = 0; t < TOKENS; t++) rows[t] = t % 3, positions[t] = t;
    SamplingRows params = {(float[]){0, 1, 2}, (int32_t[]){0, 20, 0}, (float[]){1, 0.9f, 1},
                           (float[]){0, 0, 0.1f}, (int64_t[]){1, -2, 3}, 3};
    require(core_sample(core, logits, VOCAB, TOKENS, VOCAB, rows, positions, &params, chosen) == OK,
            "sample");
    for (int t = 0; t < TOKENS; t++) out[t] = (float)chosen[t];
}

// out: the logits, [TOKENS, VOCAB], then the samples, [TOKENS].
static void run(int type, int block_size, int threads, int chunked, float *out) {
    float rope[TOKENS * DIM], hidden[TOKENS * HIDDEN];
    int32_t tokens[TOKENS], positions[TOKENS], slots[TOKENS], table[TOKENS];
    uint32_t state = 2;
    for (int i = 0; i < TOKENS * DIM; i++) rope[i] = (float)draw(&state) * 0x1p-23f - 1;
    Core *core = build(type, block_size, threads, rope);
    int blocks = (TOKENS + block_size - 1) / block_size;
    prepare_pool(core, blocks, block_size, table);
    for (int t = 0; t < TOKENS; t++) {
        tokens[t] = (int32_t)(draw(&state) % VOCAB);
        positions[t] = t;
        slots[t] = table[t / block_size] * block_size + t % block_size;
    }
    for (int t = 0, step = 0, count; t < TOKENS; t += count, step++) {
        count = chunked ? 1 + step % 8 : TOKENS;
        if (count > TOKENS - t) count = TOKENS - t;
        Batch batch = {tokens + t, positions + t, slots + t, (int32_t[]){0}, (int32_t[]){0, count},
                       table, NULL, count, 1, 1, blocks, count};
        require(core_begin(core, &batch, hidden) == OK && !core_advance(core), "forward");
        core_logits(core, hidden, count, out + t * VOCAB);
    }
    sample(core, out, out + TOKENS * VOCAB);
    core_destroy(core);
}

int main(void) {
    static float whole[TOKENS * (VOCAB + 1)], pieces[TOKENS * (VOCAB + 1)];
    const int block_sizes[] = {2, 16, 64};
    for (int type = 0; type < 3; type++) {
        run(type, 16, 1, 0, whole);
        run(type, block_sizes[type], 3, 1, pieces);
        require(!memcmp(whole, pieces, sizeof whole), "the same bits in chunks");
        fwrite(whole, sizeof whole, 1, stdout);
    }
    return 0;
}
