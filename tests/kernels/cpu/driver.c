// Runs the core without Python, for emulators and sanitizers.
//
// For each variant, it fails unless chunks, threads and block sizes leave the logits the same
// bits. It writes logits and sampled tokens to stdout as float32, to compare between builds,
// and the build's instructions to stderr.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "weights.h"

enum { VOCAB = 131, HIDDEN = 37, MLP = 75, HEADS = 6, KV_HEADS = 2, DIM = 22, LAYERS = 2 };
enum { TOKENS = 300, QKV = (HEADS + 2 * KV_HEADS) * DIM, EXPERTS = 5, PER_TOKEN = 2, WIDTH = 21 };
enum { ROPE_DIM = 6, RANK = DIM - ROPE_DIM, GROUP = 2, KEY_DIM = 7, VALUE_DIM = 41, TAPS = 4 };
enum { VALUES = KV_HEADS * GROUP * VALUE_DIM, CHANNELS = 2 * KV_HEADS * KEY_DIM + VALUES };

// WINDOWS and STATES put the first layer in a bounded pool. LATENT is for both layers.
typedef enum { PLAIN, WINDOWS, STATES, LATENT } Mixer;

typedef struct {
    int tokens;  // few, unless it is to cross a span: an emulator is slow
    int type, block_size, pool_type;
    int window;   // in the first layer
    int experts;  // in the second layer
    int ranks;    // pauses for all-reduces, as one rank of several does
    Mixer mixer;
} Variant;

static const Variant VARIANTS[] = {
    {70, BFLOAT16, 4, FLOAT8, 0, 0, 0, PLAIN},
    {TOKENS, FLOAT16, 16, FLOAT32, 0, 0, 1, PLAIN},
    {40, FLOAT32, 64, FLOAT32, 0, 0, 0, PLAIN},
    {TOKENS, INT8, 16, FLOAT32, 21, EXPERTS, 0, PLAIN},
    {70, FLOAT8, 2, FLOAT32, 40, EXPERTS, 1, PLAIN},
    {70, BFLOAT16, 4, FLOAT32, 21, 0, 1, WINDOWS},
    {40, FLOAT32, 16, FLOAT32, 0, 0, 0, STATES},
    {40, FLOAT32, 2, FLOAT32, 0, 0, 0, LATENT},
    // These round activations, so a last bit of difference between builds can grow.
    {TOKENS, BFLOAT16_DOT, 1, BFLOAT16_DOT, 21, 0, 0, PLAIN},
    {70, BFLOAT16_DOT, 32, BFLOAT16_DOT, 0, EXPERTS, 1, PLAIN},
    {70, INT8_DOT, 8, BFLOAT16, 0, EXPERTS, 0, PLAIN},
    {40, FLOAT16, 16, FLOAT16, 0, 0, 0, PLAIN},
    {40, BFLOAT16_DOT, 1, BFLOAT16_DOT, 0, 0, 0, LATENT},
    {40, FLOAT16, 32, FLOAT8, 0, 0, 0, LATENT},
};

static int usable(int type) {
    return type == BFLOAT16_DOT && !core_has_bfloat16_dot() ? BFLOAT16 : type;
}

static int is_8_bits(int type) { return type == INT8 || type == FLOAT8 || type == INT8_DOT; }

static uint32_t draw(uint32_t *state) { return (*state = *state * 1664525 + 1013904223) >> 8; }

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
}

// Random signs and fractions, with sizes from 1/8 to 1/4. In 8 bits, any number.
static void *random_weights(int type, int count, uint32_t *state) {
    type = type == BFLOAT16_DOT ? BFLOAT16 : type == INT8_DOT ? INT8 : type;
    size_t size = type == FLOAT32 ? 4 : is_8_bits(type) ? 1 : 2;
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

typedef struct {
    Core *core;
    Variant variant;
    uint32_t state;
    const float *bias, *gains;  // long enough for any matrix, and for any vector
    Op ops[60];
    int count;
} Builder;

static const Matrix *matrices(Builder *b, int type, int count, int outputs, int inputs, int gated) {
    int rows = count * outputs * (1 + gated), groups = inputs % 3 || type == INT8_DOT ? 1 : 3;
    float *scales = is_8_bits(type) ? random_weights(FLOAT32, rows * groups, &b->state) : NULL;
    for (int i = 0; scales && i < rows * groups; i++) scales[i] /= 100;
    void *values = random_weights(type, rows * inputs, &b->state);
    const float *bias = count == 1 ? b->bias : NULL;
    Weights w = {.values = values, .bias = bias, .scales = scales, .type = usable(type),
                 .group = inputs / groups, .count = count, .outputs = outputs, .inputs = inputs,
                 .biased = bias != NULL, .glu = gated ? GLU_SILU : NOT_GATED};
    const Matrix *packed = core_pack(b->core, &w);
    require(packed != NULL, "pack");
    free(values);
    free(scales);
    return packed;
}

static Rows rows(Builder *b, int width) {
    Rows taken = {.width = width};
    taken.data = core_take_rows(b->core, width, &taken.stride);
    require(taken.data != NULL, "take rows");
    return taken;
}

#define RECORD(b, ...) ((b)->ops[(b)->count++] = (Op){__VA_ARGS__})

static Rows norm(Builder *b, Rows x, const float *weight) {
    Rows out = rows(b, x.width);
    RECORD(b, NORM, .norm = {x, out, weight, 1e-5f});
    return out;
}

static Rows linear(Builder *b, int type, Rows x, Rows out, int gated, int accumulate) {
    const Matrix *matrix = matrices(b, type, 1, out.width, x.width, gated);
    RECORD(b, LINEAR, .linear = {matrix, x, out, accumulate});
    return out;
}

static void experts(Builder *b, Rows x, Rows out, int accumulate) {
    int type = b->variant.type;
    Rows scores = linear(b, FLOAT32, x, rows(b, EXPERTS), 0, 0);
    Rows chosen = rows(b, PER_TOKEN), weights = rows(b, PER_TOKEN);
    RECORD(b, ROUTE, .route = {scores, chosen, weights, b->variant.ranks, .groups = 1,
                               .top_groups = 1, .scale = 1});
    const Matrix *gate_up = matrices(b, type, EXPERTS, WIDTH, HIDDEN, 1);
    const Matrix *down = matrices(b, type, EXPERTS, HIDDEN, WIDTH, 0);
    RECORD(b, MIX_EXPERTS,
           .mix_experts = {gate_up, down, x, chosen, weights, out, EXPERTS, accumulate});
}

static void all_reduce(Builder *b, Rows partial, Rows residual) {
    if (!b->variant.ranks) return;
    RECORD(b, ALL_REDUCE, .rows = partial);
    RECORD(b, ADD, .add = {partial, residual});
}

static Rows project(Builder *b, Rows x, int width) {
    return linear(b, b->variant.type, x, rows(b, width), 0, 0);
}

static Rows attention(Builder *b, Rows x, int layer, const float *angles) {
    Rows qkv = project(b, x, QKV), out = rows(b, HEADS * DIM);
    Rows queries = {qkv.data, qkv.stride, HEADS * DIM};
    int cache = b->variant.mixer == PLAIN ? layer : 0, window = layer ? 0 : b->variant.window;
    RECORD(b, WRITE_KV,
           .write_kv = {qkv, {angles, DIM}, b->gains, b->gains, 1e-5f, 1, 1, .cache = cache});
    RECORD(b, ATTEND, .attend = {queries, out, NULL, 0, 1, 1, PAGED, cache, window});
    return out;
}

// With every option of attention, and queries that read a cache which others have written.
static Rows windowed_attention(Builder *b, Rows x, const float *angles) {
    enum { Q = HEADS * DIM, K = KV_HEADS * DIM };
    Rows qk = project(b, x, Q + K), sums = rows(b, 3), queries = project(b, x, Q);
    Rows attended = rows(b, Q), gated = rows(b, Q), out = rows(b, Q);
    Rope rope = {angles, ROPE_DIM};
    RECORD(b, MEAN_SQUARES, .mean_squares = {qk, sums, Q, K});
    RECORD(b, NORM_QK, .norm_qk = {qk, sums, Q, K, b->gains, b->gains, 1e-5f});
    RECORD(b, WRITE_KV, .write_kv = {qk, rope, NULL, NULL, 1e-5f, 0.3f, 3, BOUNDED, 0, 1, 1});
    RECORD(b, ROTATE_QUERIES, .rotate_queries = {queries, rope, b->gains, 1e-5f, DIM});
    RECORD(b, ATTEND,
           .attend = {queries, attended, b->gains, 0.2f, 0.3f, 3, BOUNDED, 0, b->variant.window});
    RECORD(b, GATE, .gate = {attended, {qk.data, qk.stride, Q}, gated, 1});
    Rows normed = norm(b, gated, NULL);
    RECORD(b, SCALE, .scale = {normed, out, 0.5f});
    return out;
}

static Rows by_head(Builder *b, Rows x, int outputs, int rest) {
    Rows out = rows(b, HEADS * (outputs + rest));
    const Matrix *stack = matrices(b, b->variant.type, HEADS, outputs, x.width / HEADS - rest, 0);
    RECORD(b, HEAD_LINEAR, .head_linear = {stack, x, out, HEADS});
    return out;
}

static Rows latent_attention(Builder *b, Rows x, int layer, const float *angles) {
    Rows queries = by_head(b, project(b, x, HEADS * (5 + ROPE_DIM)), RANK, ROPE_DIM);
    Rows latent = project(b, x, DIM), out = rows(b, HEADS * RANK);
    RECORD(b, WRITE_LATENT,
           .write_latent = {queries, latent, {angles, ROPE_DIM}, b->gains, 1e-5f, 2, layer, layer});
    RECORD(b, ATTEND, .attend = {queries, out, NULL, 0, 2, 2, PAGED, layer, 0});
    return by_head(b, out, 9, 0);
}

static Rows delta_rule(Builder *b, Rows x) {
    Rows qkvz = project(b, x, CHANNELS + VALUES), ba = project(b, x, 2 * KV_HEADS * GROUP);
    Rows out = rows(b, VALUES), convolved = rows(b, CHANNELS);
    const float *w = b->gains;
    RECORD(b, DELTA_RULE, .delta_rule = {qkvz, ba, out, convolved, w, w, w, w, 1e-2f, 0});
    return out;
}

static Rows mix(Builder *b, Rows x, int layer, const float *angles) {
    Mixer mixer = b->variant.mixer;
    if (mixer == LATENT) return latent_attention(b, x, layer, angles);
    if (mixer == PLAIN || layer) return attention(b, x, layer, angles);
    return mixer == STATES ? delta_rule(b, x) : windowed_attention(b, x, angles);
}

static int is_bounded(Variant v) { return v.mixer == WINDOWS || v.mixer == STATES; }

// Loads a decoder, and gives its head. The builder must last as long as its core.
static const Matrix *build(Builder *b, Variant v, int threads, const float *rope) {
    static float gains[TAPS * CHANNELS];
    *b = (Builder){.variant = v, .state = 1, .gains = gains};
    PoolShape pool = {is_bounded(v) ? 1 : LAYERS, KV_HEADS, DIM, v.block_size, usable(v.pool_type),
                      0};
    if (v.mixer == LATENT) pool.kv_heads = 1, pool.latent_rank = RANK;
    StateShape states = {1, KV_HEADS, GROUP, KEY_DIM, VALUE_DIM, TAPS};
    b->core = core_create(&pool, v.mixer == WINDOWS ? &pool : NULL,
                          v.mixer == STATES ? &states : NULL, threads);
    require(b->core != NULL, "create");
    const Matrix *table = matrices(b, v.type, 1, VOCAB, HIDDEN, 0);
    b->bias = random_weights(FLOAT32, TAPS * CHANNELS, &b->state);
    for (int i = 0; i < TAPS * CHANNELS; i++) gains[i] = 1 + b->bias[i];
    Rows residual = rows(b, HIDDEN), out = v.ranks ? rows(b, HIDDEN) : residual;
    RECORD(b, EMBED, .embed = {table, residual, 0});
    for (int layer = 0; layer < LAYERS; layer++) {
        Rows attended = mix(b, norm(b, residual, gains), layer, rope);
        all_reduce(b, linear(b, v.type, attended, out, 0, !v.ranks), residual);
        Rows x = norm(b, residual, gains);
        if (layer && v.experts) experts(b, x, out, !v.ranks);
        else linear(b, v.type, linear(b, v.type, x, rows(b, MLP), 1, 0), out, 0, !v.ranks);
        all_reduce(b, out, residual);
    }
    Rows hidden = norm(b, residual, gains);
    RECORD(b, KEEP_ROWS, .rows = hidden);
    RECORD(b, .kind = KEEP_TOKENS);
    RECORD(b, OUTPUT, .rows = hidden);
    require(core_load_program(b->core, &(Program){b->ops, b->count, VOCAB, TOKENS}) == OK, "load");
    free((void *)b->bias);
    return table;
}

// Fills a pool with NaN, and gives a table that runs through it backwards.
static void prepare_pool(Core *core, int pool, int blocks, int heads, size_t block_floats,
                         int32_t *table) {
    require(core_allocate_pool(core, pool, blocks) == OK, "allocate");
    size_t bytes = blocks * block_floats * sizeof(float);
    void *nans = memset(malloc(bytes), 0xff, bytes);
    for (int i = 0; i < blocks; i++) table[i] = blocks - 1 - i;
    require(core_scatter(core, pool, table, blocks, 0, heads, nans) == OK, "scatter");
    require(core_gather(core, pool, table, blocks, 0, heads, nans) == OK, "gather");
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
    int32_t tokens[TOKENS], positions[TOKENS], slots[TOKENS], table[TOKENS], snapshots[TOKENS];
    uint32_t state = 2;
    memset(out, 0, TOKENS * (VOCAB + 1) * sizeof(float));
    for (int i = 0; i < TOKENS * DIM; i++) rope[i] = (float)draw(&state) * 0x1p-23f - 1;
    Builder builder;
    const Matrix *head = build(&builder, variant, threads, rope);
    Core *core = builder.core;
    int blocks = (TOKENS + block_size - 1) / block_size;
    int heads = variant.mixer == LATENT ? 1 : KV_HEADS;
    size_t kv_floats = LAYERS * KV_HEADS * block_size * DIM * 2;
    size_t state_floats = VALUES * KEY_DIM + (TAPS - 1) * CHANNELS;
    if (variant.mixer == STATES) prepare_pool(core, BOUNDED, 3, heads, state_floats, table);
    if (variant.mixer == WINDOWS) prepare_pool(core, BOUNDED, blocks, heads, kv_floats, table);
    prepare_pool(core, PAGED, blocks, heads, kv_floats, table);
    for (int t = 0; t < TOKENS; t++) {
        tokens[t] = (int32_t)(draw(&state) % VOCAB);
        positions[t] = t;
        slots[t] = table[t / block_size] * block_size + t % block_size;
        snapshots[t] = -1;
    }
    for (int t = 0, step = 0, count; t < variant.tokens; t += count, step++) {
        count = chunked ? 1 + step % 8 : TOKENS;
        if (count > variant.tokens - t) count = variant.tokens - t;
        Places kv = {slots + t, table, 1, blocks};
        // Each chunk starts from the snapshot that the one before it took at its last token.
        Places states = {snapshots + t, (int32_t[]){step % 2, 2}, 1, 2};
        snapshots[t + count - 1] = 1 - step % 2;
        Batch batch = {tokens + t, positions + t, (int32_t[]){0}, (int32_t[]){0, count}, NULL,
                       count, 1, count, {kv, variant.mixer == STATES ? states : kv}};
        require(core_begin(core, &batch, hidden) == OK, "begin");
        for (int32_t op; core_advance(core, &op);) require(variant.ranks, "no pause without ranks");
        core_matmul(core, head, hidden, count, out + t * VOCAB);
        if (variant.mixer == WINDOWS) core_cap(core, out + t * VOCAB, count * VOCAB, 2);
    }
    sample(core, out, variant.tokens, out + TOKENS * VOCAB);
    core_destroy(core);
}

// A single matmul has the same inputs in every build, so its results are close in all types. They
// are exact in bfloat16, and many are at the limits of int8's 16-bit sums. It fills `out`.
static void multiply(int type, float *out) {
    enum { ROWS = 50, INPUTS = 3143 };  // more than a chunk of steps in every type
    static float x[ROWS * INPUTS];
    Builder b = {.state = 3};
    b.core = core_create(&(PoolShape){1, 1, 2, 16, FLOAT32, 0}, NULL, NULL, 2);
    const Matrix *m = matrices(&b, type, 1, VOCAB, INPUTS, 0);
    require(core_load_program(b.core, &(Program){0}) == OK, "load");
    for (int i = 0; i < ROWS * INPUTS; i++)
        x[i] = (i / INPUTS % 2 ? (int)(draw(&b.state) % 255) - 127 : i / INPUTS - 24) / 1024.0f;
    memset(out, 0, TOKENS * (VOCAB + 1) * sizeof(float));
    core_matmul(b.core, m, x, ROWS, out);
    core_destroy(b.core);
}

// Of each kind of 4-bit matrix, in both arithmetics. Fails unless few rows give the bits of many.
static void multiply_4_bits(float *out) {
    enum { ROWS = 11, OUTPUTS = 263, INPUTS = 384, MOST_SCALES = OUTPUTS * INPUTS / 8 };
    static const struct {
        FourBitForm form;
        int group;
        uint32_t scale, varying;  // the bits of each scale, and those of them that are random
    } KINDS[] = {
        {{INT4, SCALE_BFLOAT16, 0, 0, 0}, 128, 0x3d00, 0x807f},
        {{INT4, SCALE_FLOAT16, 1, 0, 0}, 32, 0x2800, 0x3ff},
        {{INT4, SCALE_FLOAT32, 1, 1, 0}, 24, 0x3d000000, 0x7fffff},
        {{E2M1, SCALE_E4M3, 0, 0, 1}, 16, 0, 0x3f},
        {{E2M1, SCALE_E8M0, 0, 0, 0}, 32, 120, 3},
    };
    static uint8_t codes[OUTPUTS * INPUTS / 2], scales[4 * MOST_SCALES], zeros[MOST_SCALES];
    static float x[ROWS * INPUTS], few[ROWS * OUTPUTS], row_scales[OUTPUTS];
    int32_t order[INPUTS];
    uint32_t state = 4;
    for (int i = 0; i < INPUTS; i++) order[i] = i * 7 % INPUTS;
    for (int i = 0; i < OUTPUTS; i++) row_scales[i] = 1 / (1.0f + (float)i);
    for (int i = 0; i < MOST_SCALES; i++) zeros[i] = (uint8_t)(draw(&state) % 17);
    for (int i = 0; i < ROWS * INPUTS; i++)
        x[i] = i < INPUTS ? 1 : (float)draw(&state) * 0x1p-23f - 1;
    memset(out, 0, TOKENS * (VOCAB + 1) * sizeof(float));
    for (size_t n = 0; n < 2 * sizeof KINDS / sizeof *KINDS; n++, out += ROWS * OUTPUTS) {
        const __typeof__(*KINDS) kind = KINDS[n / 2];
        int size = kind.form.codes == E2M1 ? 1 : kind.form.scale_type == SCALE_FLOAT32 ? 4 : 2;
        for (size_t i = 0; i < sizeof codes; i++) codes[i] = (uint8_t)(draw(&state) >> 8);
        for (int i = 0; i < OUTPUTS * INPUTS / kind.group; i++) {
            uint32_t bits = kind.scale | (draw(&state) & kind.varying);
            memcpy(scales + i * size, &bits, size);
        }
        Weights w = {.values = codes, .scales = row_scales, .type = n % 2 ? INT8_DOT : FLOAT32,
                     .group = kind.group, .count = 1, .outputs = OUTPUTS, .inputs = INPUTS,
                     .four_bit = kind.form, .group_scales = scales, .zeros = zeros, .order = order};
        Core *core = core_create(&(PoolShape){1, 1, 2, 16, FLOAT32, 0}, NULL, NULL, 1);
        const Matrix *m = core_pack(core, &w);
        require(m && core_load_program(core, &(Program){0}) == OK, "load");
        core_matmul(core, m, x, ROWS, out);
        for (int count = 1; count <= 2; count++) {
            core_matmul(core, m, x, count, few);
            require(!memcmp(few, out, count * OUTPUTS * sizeof(float)), "the same bits in 4 bits");
        }
        core_destroy(core);
    }
}

int main(void) {
    static float whole[TOKENS * (VOCAB + 1)], pieces[TOKENS * (VOCAB + 1)];
    for (size_t i = 0; i < sizeof VARIANTS / sizeof *VARIANTS; i++) {
        run(VARIANTS[i], 16, 1, 0, whole);
        run(VARIANTS[i], VARIANTS[i].block_size, 3, 1, pieces);
        require(!memcmp(whole, pieces, sizeof whole), "the same bits in chunks");
        fwrite(whole, sizeof whole, 1, stdout);
    }
    for (int type = BFLOAT16_DOT; type <= INT8_DOT; type++) {
        multiply(type, whole);
        fwrite(whole, sizeof whole, 1, stdout);
    }
    multiply_4_bits(whole);
    fwrite(whole, sizeof whole, 1, stdout);
    fputs(core_instructions(), stderr);
    return 0;
}
