// Runs the core without Python, for emulators and sanitizers.
//
// For each variant, it fails unless chunks, threads and block sizes leave the logits the same
// bits. It writes logits and sampled tokens to stdout as float32, to compare between builds.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum { VOCAB = 131, HIDDEN = 37, MLP = 75, HEADS = 6, KV_HEADS = 2, DIM = 22, LAYERS = 2 };
enum { TOKENS = 300, QKV = (HEADS + 2 * KV_HEADS) * DIM, EXPERTS = 5, PER_TOKEN = 2, WIDTH = 21 };
enum { BFLOAT16, FLOAT16, FLOAT32, INT8, FLOAT8 };

typedef struct {
    int tokens;  // few, unless it is to cross a span: an emulator is slow
    int type, block_size, fp8_pool, window;
    int experts;  // in the second layer
    int ranks;    // pauses for sums, as one rank of several does
} Variant;

static const Variant VARIANTS[] = {
    {70, BFLOAT16, 4, 1, 0, 0, 0},
    {TOKENS, FLOAT16, 16, 0, 0, 0, 1},
    {40, FLOAT32, 64, 0, 0, 0, 0},
    {TOKENS, INT8, 16, 0, 21, EXPERTS, 0},
    {70, FLOAT8, 2, 0, 40, EXPERTS, 1},
};

static uint32_t draw(uint32_t *state) { return (*state = *state * 1664525 + 1013904223) >> 8; }

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
}

// Random signs and fractions, with sizes from 1/8 to 1/4. In 8 bits, any number.
static void *random_weights(int type, int count, uint32_t *state) {
    size_t size = type == FLOAT32 ? 4 : type >= INT8 ? 1 : 2;
    char *weights = malloc(count * size);
    for (int i = 0; i < count; i++) {
        uint32_t bits = draw(state);
        uint32_t by_type[] = {0x3e00 | (bits & 0x807f), 0x3000 | (bits & 0x83ff),
                              0x3e000000 | (bits << 8 & 0x807fffff), bits >> 8,
                              bits % 127 | (bits >> 8 & 0x80)};
        memcpy(weights + i * size, &by_type[type], size);
    }
    return weights;
}

static Weights random_matrix(int type, int outputs, int inputs, const float *bias,
                             uint32_t *state) {
    int groups = inputs % 3 ? 1 : 3;
    float *scales = type >= INT8 ? random_weights(FLOAT32, outputs * groups, state) : NULL;
    for (int i = 0; scales && i < outputs * groups; i++) scales[i] /= 100;
    void *values = random_weights(type, outputs * inputs, state);
    return (Weights){values, bias, scales, type, inputs / groups};
}

static void free_matrix(Weights w) {
    free(w.values);
    free((void *)w.scales);
}

static void load_layer(Core *core, int index, int type, int experts, const float *norm,
                       const float *bias, uint32_t *state) {
    int mlps = experts ? experts : 1, width = experts ? WIDTH : MLP;
    LayerWeights w = {.attention_norm = norm, .q_norm = norm, .k_norm = norm, .mlp_norm = norm};
    w.qkv = random_matrix(type, QKV, HIDDEN, bias, state);
    w.out = random_matrix(type, HIDDEN, HEADS * DIM, bias, state);
    if (experts) w.router = random_matrix(FLOAT32, experts, HIDDEN, NULL, state);
    w.gate_up = random_matrix(type, mlps * 2 * width, HIDDEN, experts ? NULL : bias, state);
    w.down = random_matrix(type, mlps * HIDDEN, width, experts ? NULL : bias, state);
    require(core_load_layer(core, index, &w) == OK, "load a layer");
    Weights all[] = {w.qkv, w.out, w.router, w.gate_up, w.down};
    for (int i = 0; i < 5; i++) free_matrix(all[i]);
}

static Core *build(Variant v, int threads, const float *rope) {
    static float partial[SLICE_TOKENS * HIDDEN];
    Shape shape = {VOCAB, 0, VOCAB, HIDDEN, MLP, LAYERS, HEADS, KV_HEADS, DIM, v.block_size, 1,
                   v.fp8_pool, v.window, v.experts, PER_TOKEN, WIDTH, v.ranks, 1e-5f};
    Core *core = core_create(&shape, rope, TOKENS, v.ranks ? partial : NULL, threads);
    require(core != NULL, "create");
    uint32_t state = 1;
    float norm[HIDDEN], *bias = random_weights(FLOAT32, QKV, &state);
    for (int i = 0; i < HIDDEN; i++) norm[i] = 1 + bias[i];
    for (int layer = 0; layer < LAYERS; layer++)
        load_layer(core, layer, v.type, layer ? v.experts : 0, norm, bias, &state);
    Weights embedding = random_matrix(v.type, VOCAB, HIDDEN, NULL, &state);
    require(core_load_embedding(core, &embedding) == OK, "load the embedding");
    require(core_load_head(core, norm, NULL) == OK, "load the head");
    free_matrix(embedding);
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

static void sample(Core *core, const float *logits, int count, float *out) {
    int32_t rows[TOKENS], positions[TOKENS], chosen[TOKENS];
    for (int t = 0; t < count; t++) rows[t] = t % 3, positions[t] = t;
    SamplingRows params = {(float[]){0, 1, 2}, (int32_t[]){0, 20, 0}, (float[]){1, 0.9f, 1},
                           (float[]){0, 0, 0.1f}, (int64_t[]){1, -2, 3}, 3};
    require(core_sample(core, logits, VOCAB, count, VOCAB, rows, positions, &params, chosen) == OK,
            "sample");
    for (int t = 0; t < count; t++) out[t] = (float)chosen[t];
}

// out: the logits, [TOKENS, VOCAB], then the samples, [TOKENS].
static void run(Variant variant, int block_size, int threads, int chunked, float *out) {
    variant.block_size = block_size;
    float rope[TOKENS * DIM], hidden[TOKENS * HIDDEN];
    int32_t tokens[TOKENS], positions[TOKENS], slots[TOKENS], table[TOKENS];
    uint32_t state = 2;
    memset(out, 0, TOKENS * (VOCAB + 1) * sizeof(float));
    for (int i = 0; i < TOKENS * DIM; i++) rope[i] = (float)draw(&state) * 0x1p-23f - 1;
    Core *core = build(variant, threads, rope);
    int blocks = (TOKENS + block_size - 1) / block_size;
    prepare_pool(core, blocks, block_size, table);
    for (int t = 0; t < TOKENS; t++) {
        tokens[t] = (int32_t)(draw(&state) % VOCAB);
        positions[t] = t;
        slots[t] = table[t / block_size] * block_size + t % block_size;
    }
    for (int t = 0, step = 0, count; t < variant.tokens; t += count, step++) {
        count = chunked ? 1 + step % 8 : TOKENS;
        if (count > variant.tokens - t) count = variant.tokens - t;
        Batch batch = {tokens + t, positions + t, slots + t, (int32_t[]){0}, (int32_t[]){0, count},
                       table, NULL, count, 1, 1, blocks, count};
        require(core_begin(core, &batch, hidden) == OK, "begin");
        while (core_advance(core)) require(variant.ranks, "no pause without ranks");
        core_logits(core, hidden, count, out + t * VOCAB);
    }
    sample(core, out, variant.tokens, out + TOKENS * VOCAB);
    core_destroy(core);
}

int main(void) {
    static float whole[TOKENS * (VOCAB + 1)], pieces[TOKENS * (VOCAB + 1)];
    for (size_t i = 0; i < sizeof VARIANTS / sizeof *VARIANTS; i++) {
        run(VARIANTS[i], 16, 1, 0, whole);
        run(VARIANTS[i], VARIANTS[i].block_size, 3, 1, pieces);
        require(!memcmp(whole, pieces, sizeof whole), "the same bits in chunks");
        fwrite(whole, sizeof whole, 1, stdout);
    }
    return 0;
}
