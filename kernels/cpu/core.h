// What the library exports. bindings.py mirrors this file.
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef enum { OK, NO_MEMORY, BAD_TOKEN, BAD_POSITION, BAD_BLOCK, BAD_ROW, BAD_LAYOUT } Status;

typedef struct {
    int32_t vocab_size, hidden_size, intermediate_size;
    int32_t num_layers, num_heads, num_kv_heads, head_dim;
    int32_t block_size, weight_type, tied_embeddings, qk_norm;
    float rms_eps;
} Shape;

// Matrices are [out, in] in the shape's weight type. The rest is float32, and NULL where absent.
typedef struct {
    const void *qkv, *out, *gate_up, *down;
    const float *qkv_bias, *out_bias, *gate_up_bias, *down_bias;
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

// rope: [positions, head_dim], cosines then sines; it must outlive the core. Everything else that
// is loaded is copied. Gives NULL without memory or threads.
EXPORT Core *core_create(const Shape *shape, const float *rope, int32_t positions, int32_t threads);
EXPORT void core_destroy(Core *core);
EXPORT void core_load_embedding(Core *core, const void *weights);
EXPORT void core_load_layer(Core *core, int32_t index, const LayerWeights *weights);
EXPORT void core_load_head(Core *core, const float *norm, const void *weights);  // NULL if tied
EXPORT Status core_allocate_pool(Core *core, int32_t blocks);

// One of these three may run at a time.
EXPORT Status core_forward(Core *core, const Batch *batch, float *hidden);
EXPORT void core_logits(Core *core, float *hidden, int32_t count, float *logits);
EXPORT Status core_sample(Core *core, const float *logits, int64_t stride, int32_t count,
                          int32_t vocab, const int32_t *rows, const int32_t *positions,
                          const SamplingRows *params, int32_t *out);

// These run on the calling thread alone, beside anything that leaves their blocks alone.
EXPORT Status core_gather(const Core *core, const int32_t *blocks, int32_t count, void *out);
EXPORT Status core_scatter(const Core *core, const int32_t *blocks, int32_t count, const void *in);
