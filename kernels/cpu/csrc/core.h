// What the library exports, beside weights.h. bindings.py mirrors this file.
//
// The core knows operations and no model. Its caller packs matrices, takes rows for activations,
// and loads a program: a list of operations on those. Each step then runs that program.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// The most tokens that go through a program together, which keeps activations in cache.
#define SLICE_TOKENS 576

typedef enum {
    OK, NO_MEMORY, BAD_TOKEN, BAD_POSITION, BAD_BLOCK, BAD_ROW, BAD_LAYOUT, BAD_HEAD
} Status;

typedef struct Core Core;
typedef struct Matrix Matrix;

// What weights and KV are held in. The first five are widened, and multiplied in float32. The last
// two go through dot products with 32-bit sums, and the other operand is rounded to match.
typedef enum { BFLOAT16, FLOAT16, FLOAT32, INT8, FLOAT8, BFLOAT16_DOT, INT8_DOT } ElementType;

// The paged pool holds every token's KV. The bounded one, if any, holds windows or states.
enum { PAGED, BOUNDED, POOLS };

// These two are as in kernels/executor.py.
typedef struct {
    int32_t caches, kv_heads, head_dim, block_size;
    int32_t type;  // an ElementType, but not of int8
    int32_t latent_rank;
} PoolShape;

typedef struct {
    int32_t caches, kv_heads, group, key_dim, value_dim, taps;
} StateShape;

// Activations: a row of `width` floats for each token, `stride` floats apart.
typedef struct {
    float *data;
    size_t stride;
    int32_t width;
} Rows;

// The arguments of each operation. kernels/operations.py says what those that it names compute.
// With `accumulate`, the result is added to `out`. A cache is numbered within its pool.
typedef struct {
    const Matrix *table;
    Rows out;
    int32_t first_token;
} Embed;

typedef struct {
    Rows x, out;
    const float *weight;  // or NULL
    float eps;
} Norm;

typedef struct {
    Rows x, out;
    float factor;
} Scale;

typedef struct {
    Rows x, gate, out;
    int32_t gelu;  // or else a sigmoid
} Gate;

typedef struct {
    Rows x, out;
} Add;

typedef struct {
    const Matrix *matrix;
    Rows x, out;
    int32_t accumulate;
} Linear;

typedef struct {
    const Matrix *matrices;  // one for each head
    Rows x, out;
    int32_t heads;
} HeadLinear;

// `norm_qk` is these two, with an all-reduce of `sums` between them. Its three columns are q's mean
// square, k's, and a 1 that counts the ranks.
typedef struct {
    Rows qkv, sums;
    int32_t q_width, k_width;
} MeanSquares;

typedef struct {
    Rows qkv, sums;
    int32_t q_width, k_width;
    const float *q_norm, *k_norm;
    float eps;
} NormQk;

typedef struct {
    const float *table;  // [positions, width]: cosines, then sines
    int32_t width;
} Rope;

// In the next three, the queries stay in place, at the start of each row.
typedef struct {
    Rows qkv;
    Rope rope;
    const float *q_norm, *k_norm;  // or NULL
    float eps, key_scale, value_scale;
    int32_t pool, cache, v_norm, keys_as_values;
} WriteKv;

typedef struct {
    Rows queries;
    Rope rope;
    const float *q_norm;  // or NULL
    float eps;
    int32_t head_dim;
} RotateQueries;

typedef struct {
    Rows queries, latent;
    Rope rope;
    const float *norm;
    float eps, key_scale;
    int32_t cache, interleaved;
} WriteLatent;

typedef struct {
    Rows queries, out;
    const float *sinks;  // or NULL
    float scale;         // 0: head_dim ** -0.5
    float key_scale, value_scale;
    int32_t pool, cache, window;
} Attend;

typedef struct {
    Rows qkvz, ba, out;
    Rows convolved;            // working memory, as wide as q, k and v
    const float *convolution;  // [taps, channels]
    const float *log_decay, *time_bias, *norm;
    float eps;
    int32_t cache;
} DeltaRule;

// `scores` is overwritten. `chosen` holds the experts' indices as floats.
typedef struct {
    Rows scores, chosen, weights;
    int32_t normalise, sigmoid, groups, top_groups;
    float scale;
    const float *selection_bias, *expert_scales;  // or NULL
} Route;

typedef struct {
    const Matrix *gate_up, *down;  // one for each expert
    Rows x, chosen, weights, out;
    int32_t experts, accumulate;
} MixExperts;

typedef enum {
    EMBED, NORM, SCALE, GATE, ADD, LINEAR, HEAD_LINEAR, MEAN_SQUARES, NORM_QK, WRITE_KV,
    ROTATE_QUERIES, WRITE_LATENT, ATTEND, DELTA_RULE, ROUTE, MIX_EXPERTS,
    ALL_REDUCE,   // pauses the step: see `core_advance`
    KEEP_ROWS,    // moves the rows of the batch's kept tokens to the front
    KEEP_TOKENS,  // drops the other tokens, after a KEEP_ROWS for all rows that are still needed
    OUTPUT,       // copies the rows to the step's result, after KEEP_TOKENS
} OpKind;

typedef struct {
    int32_t kind;
    union {
        Embed embed;
        Norm norm;
        Scale scale;
        Gate gate;
        Add add;
        Linear linear;
        HeadLinear head_linear;
        MeanSquares mean_squares;
        NormQk norm_qk;
        WriteKv write_kv;
        RotateQueries rotate_queries;
        WriteLatent write_latent;
        Attend attend;
        DeltaRule delta_rule;
        Route route;
        MixExperts mix_experts;
        Rows rows;  // for ALL_REDUCE, KEEP_ROWS and OUTPUT
    };
} Op;

// All that the operations point to must outlive the core. Only batches are checked, against
// `vocab_size` and `positions`, so the operations' sizes must fit one another.
typedef struct {
    const Op *ops;
    int32_t count, vocab_size, positions;
} Program;

// Where a batch's tokens and sequences lie in one pool.
typedef struct {
    const int32_t *slots, *tables;
    int32_t table_rows, table_width;
} Places;

// As in kernels/interface.py.
typedef struct {
    const int32_t *tokens, *positions, *rows, *offsets;
    const int32_t *keep;  // NULL: every token
    int32_t num_tokens, num_entries, num_kept;
    Places places[POOLS];
} Batch;

typedef struct {
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const int64_t *noise_key;
    int32_t num_rows;
} SamplingRows;

// The instructions that this build uses, such as "AVX-512 BF16 VNNI".
EXPORT const char *core_instructions(void);
// If not, BFLOAT16_DOT must not be used.
EXPORT int32_t core_has_bfloat16_dot(void);

// These two give NULL without memory or threads. Matrices and rows are freed with the core.
// At least one of `windows` and `states` is NULL.
EXPORT Core *core_create(const PoolShape *paged, const PoolShape *windows, const StateShape *states,
                         int32_t threads);
// Room for SLICE_TOKENS rows, `stride` floats apart.
EXPORT float *core_take_rows(Core *core, int32_t width, size_t *stride);

EXPORT Status core_load_program(Core *core, const Program *program);  // once, after all packing
EXPORT Status core_allocate_pool(Core *core, int32_t pool, int32_t blocks);
// Between steps. The ledger of ledger.h must outlive the core.
EXPORT void core_share(Core *core, const void *ledger, int32_t entry);
EXPORT void core_destroy(Core *core);

// One of these five may run at a time. A step that is begun may be left unfinished.
// result: [kept tokens, the width of the program's OUTPUT]
EXPORT Status core_begin(Core *core, const Batch *batch, float *result);
// Runs the step to its end and gives 0, or stops at an ALL_REDUCE, gives its index in `op`, and
// gives a count of its rows. The caller sums those over the ranks in place, and calls again.
EXPORT int32_t core_advance(Core *core, int32_t *op);
// x: [count, inputs]. out: [count, outputs]. There may be any number of rows.
EXPORT void core_matmul(Core *core, const Matrix *matrix, float *x, int32_t count, float *out);
EXPORT void core_cap(Core *core, float *logits, int64_t count, float cap);
EXPORT Status core_sample(Core *core, const float *logits, int64_t stride, int32_t count,
                          int32_t vocab, const int32_t *rows, const int32_t *positions,
                          const SamplingRows *params, int32_t *out);

// These run on the calling thread alone, beside anything that leaves their blocks alone.
EXPORT Status core_gather(const Core *core, int32_t pool, const int32_t *blocks, int32_t count,
                          int32_t first_head, int32_t heads, void *out);
EXPORT Status core_scatter(const Core *core, int32_t pool, const int32_t *blocks, int32_t count,
                           int32_t first_head, int32_t heads, const void *in);
