// What the library exports. bindings.py mirrors this file.
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef enum {
    OK, NO_MEMORY, BAD_TOKEN, BAD_POSITION, BAD_BLOCK, BAD_ROW, BAD_LAYOUT, BAD_HEAD
} Status;

// One rank's part of a model. Of `vocab_size` tokens, it holds `held_tokens` from `first_token`.
typedef struct {
    int32_t vocab_size, first_token, held_tokens, hidden_size, intermediate_size;
    int32_t num_layers, num_heads, num_kv_heads, head_dim;
    int32_t block_size, qk_norm, fp8_pool, sliding_window;
    int32_t num_experts, experts_per_token, expert_width, normalise_shares;
    float rms_eps;
} Shape;

// A matrix to load. Its values are used up: their pages go back to the system as they are packed.
typedef struct {
    void *values;         // [out, in]
    const float *bias;    // [out], or NULL
    const float *scales;  // [out, in / group], for a type of 8 bits
    int32_t type, group;  // type: a WeightType
} Weights;

// If the router has values, `gate_up` and `down` are those of all the experts, one after another.
typedef struct {
    Weights qkv, out, router, gate_up, down;
    const float *attention_norm, *q_norm, *k_norm, *mlp_norm;
} LayerWeights;

// As in kernels/interface.py.
typedef struct {
    const int32_t *tokens, *positions, *slots, *rows, *offsets, *block_tables;
    const int32_t *keep;  // NULL: every token
    int32_t num_tokens, num_entries, table_rows, table_width, num_kept;
} Batch;

typedef struct {
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const int64_t *noise_key;
    int32_t num_rows;
} SamplingRows;

typedef struct Core Core;

// The most tokens that go through the layers together, which keeps activations in cache.
#define SLICE_TOKENS 576

// rope: [positions, head_dim], cosines then sines. partial: [SLICE_TOKENS, hidden_size], or NULL
// if there are no other ranks. Both must outlive the core. Gives NULL without memory or threads.
EXPORT Core *core_create(const Shape *shape, const float *rope, int32_t positions, float *partial,
                         int32_t threads);
EXPORT void core_destroy(Core *core);
EXPORT Status core_load_embedding(Core *core, const Weights *weights);
EXPORT Status core_load_layer(Core *core, int32_t index, const LayerWeights *weights);
// After the embedding, which serves as the head if `weights` is NULL.
EXPORT Status core_load_head(Core *core, const float *norm, const Weights *weights);
EXPORT Status core_allocate_pool(Core *core, int32_t blocks);

// One of these four may run at a time. A step that is begun may be left unfinished.
EXPORT Status core_begin(Core *core, const Batch *batch, float *hidden);
// Runs the step to its end and gives 0, or stops and gives a count of rows of `partial`. The
// caller replaces those with their sum over the ranks, and calls again.
EXPORT int32_t core_advance(Core *core);
// logits: [count, held_tokens]
EXPORT void core_logits(Core *core, float *hidden, int32_t count, float *logits);
EXPORT Status core_sample(Core *core, const float *logits, int64_t stride, int32_t count,
                          int32_t vocab, const int32_t *rows, const int32_t *positions,
                          const SamplingRows *params, int32_t *out);

// These run on the calling thread alone, beside anything that leaves their blocks alone.
EXPORT Status core_gather(const Core *core, const int32_t *blocks, int32_t count,
                          int32_t first_head, int32_t heads, void *out);
EXPORT Status core_scatter(const Core *core, const int32_t *blocks, int32_t count,
                           int32_t first_head, int32_t heads, const void *in);
