// Chooses a token from each row of logits, as SamplingRows in kernels/interface.py defines it.
#include <math.h>
#include <stdlib.h>

#include "memory.h"
#include "model.h"

// The noise spans less than 20, so a token this far below the best cannot win, and even a million
// of them hold less mass than a float32 top_p can tell from none.
#define REACH 32
#define BUCKET_BITS 10

typedef struct {
    int32_t token;
    float x;       // logit / temperature
    float weight;  // 1 for top-k, its unnormalised probability for top-p
} Candidate;

// The first largest logit, which is never a NaN; 0 if all are.
static int first_largest(const float *logits, int vocab) {
    enum { STRETCH = 32 * LANES };
    float top = -INFINITY;
    int where = 0;
    for (int start = 0; start < vocab; start += STRETCH) {
        vec tops = vec_splat(-INFINITY);
        for (int i = start; i < MIN(vocab, start + STRETCH); i += LANES)
            tops = vec_max(vec_load_first(logits + i, vocab - i, -INFINITY), tops);
        if (vec_largest(tops) > top) top = vec_largest(tops), where = start;
    }
    while (where < vocab && logits[where] != top) where++;
    return where < vocab ? where : 0;
}

// An integer that falls as x rises.
static uint32_t rank_key(float x) {
    uint32_t bits;
    x += 0.0f;  // -0 ties with +0
    memcpy(&bits, &x, sizeof bits);
    return bits ^ (bits >> 31 ? 0 : 0x7fffffff);
}

// The largest x such that the candidates at or above it weigh `target` or more. Each round buckets
// those still in question and keeps only the bucket in which the target is reached.
static float find_threshold(const Candidate *from, int count, double target, Candidate *spare) {
    for (;; from = spare) {
        uint32_t low = UINT32_MAX, high = 0;
        for (int i = 0; i < count; i++) {
            uint32_t key = rank_key(from[i].x);
            low = MIN(low, key), high = MAX(high, key);
        }
        if (low == high) return from[0].x;
        int shift = MAX(0, 32 - __builtin_clz(high - low) - BUCKET_BITS);
        double weights[1 << BUCKET_BITS] = {0};
        for (int i = 0; i < count; i++)
            weights[(rank_key(from[i].x) - low) >> shift] += from[i].weight;
        // The target stays positive past the first bucket, so the search ends on one in use.
        uint32_t bucket = 0;
        while (bucket < (high - low) >> shift && weights[bucket] < target)
            target -= weights[bucket++];
        int left = 0;
        for (int i = 0; i < count; i++)
            if ((rank_key(from[i].x) - low) >> shift == bucket) spare[left++] = from[i];
        count = left;
    }
}

static int drop_below(Candidate *candidates, int count, float threshold) {
    int left = 0;
    for (int i = 0; i < count; i++) {
        Candidate c = candidates[i];
        candidates[left] = c;
        left += c.x >= threshold;
    }
    return left;
}

// Sets each weight to exp(x - top), and gives their total.
static double weigh(Candidate *candidates, int count, float top) {
    double total = 0;
    for (int start = 0; start < count; start += LANES) {
        Candidate *c = candidates + start;
        vec x;
        UNROLL for (int i = 0; i < LANES; i++) x[i] = c[MIN(i, count - start - 1)].x;
        vec weights = vec_exp2((x - top) * LOG2_E);
        for (int i = 0; i < MIN(LANES, count - start); i++) total += c[i].weight = weights[i];
    }
    return total;
}

static uint64_t mix64(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

static uint32_t mix32(uint32_t h) {
    h = (h ^ h >> 16) * 0x85EBCA6B;
    h = (h ^ h >> 13) * 0xC2B2AE35;
    return h ^ h >> 16;
}

static int draw(const Candidate *candidates, int count, float top, uint64_t key) {
    int winner = 0;
    float best = -INFINITY, floor = top - 3;  // no noise is below -3, so the winner scores more
    for (int i = 0; i < count; i++) {
        Candidate c = candidates[i];
        uint32_t h = mix32(mix32((uint32_t)key ^ (uint32_t)c.token * 0x9E3779B1) +
                           (uint32_t)(key >> 32));
        // The noise is at most -log(1 - u), which the leading ones of h bound. That spares nearly
        // every token its two logarithms.
        if (c.x + 0.7f * (float)(__builtin_clz(~h | 1) + 1) < floor) continue;
        float score = c.x - logf(-logf(((float)(h >> 9) + 0.5f) * 0x1p-23f));
        if (score > best) best = score, winner = c.token, floor = MAX(floor, score);
    }
    return winner;
}

typedef struct {
    const float *logits;
    int64_t stride;
    int vocab;
    const int32_t *rows, *positions;
    const SamplingRows *params;
    Candidate *scratch;  // [threads, 2, vocab]
    int32_t *out;
} Sampling;

static int sample_row(const Sampling *s, int index, Candidate *candidates) {
    const SamplingRows *params = s->params;
    const float *logits = s->logits + index * s->stride;
    int row = s->rows[index], greedy = first_largest(logits, s->vocab);
    if (row < 0 || !(params->temperature[row] > 0)) return greedy;
    float temperature = params->temperature[row], top = logits[greedy] / temperature;
    if (!isfinite(top)) return greedy;

    int count = 0;
    for (int token = 0; token < s->vocab; token++) {
        float x = logits[token] / temperature;
        candidates[count] = (Candidate){token, x, 1};
        count += x >= top - REACH;
    }
    Candidate *spare = candidates + s->vocab;
    int top_k = params->top_k[row];
    if (top_k > 0 && top_k < count)
        count = drop_below(candidates, count, find_threshold(candidates, count, top_k, spare));
    if (params->top_p[row] < 1) {
        double target = weigh(candidates, count, top) * params->top_p[row];
        count = drop_below(candidates, count, find_threshold(candidates, count, target, spare));
    }
    if (params->min_p[row] > 0)
        count = drop_below(candidates, count, top + logf(MIN(params->min_p[row], 1)));
    uint64_t position = (uint64_t)s->positions[index];
    return draw(candidates, count, top,
                mix64((uint64_t)params->noise_key[row] + position * 0x9E3779B97F4A7C15));
}

static void run_row(const void *job, int index, int thread) {
    const Sampling *s = job;
    s->out[index] = sample_row(s, index, s->scratch + (size_t)thread * 2 * s->vocab);
}

Status core_sample(Core *core, const float *logits, int64_t stride, int32_t count, int32_t vocab,
                   const int32_t *rows, const int32_t *positions, const SamplingRows *params,
                   int32_t *out) {
    for (int i = 0; i < count; i++)
        if (rows[i] >= params->num_rows) return BAD_ROW;
    size_t bytes = (size_t)team_size(core->team) * 2 * vocab * sizeof(Candidate);
    if (bytes > core->sampler_bytes) {
        free(core->sampler_scratch);
        core->sampler_scratch = reserve_bytes(bytes);
        core->sampler_bytes = core->sampler_scratch ? bytes : 0;
        if (!core->sampler_scratch) return NO_MEMORY;
    }
    Sampling s = {logits, stride, vocab, rows, positions, params, core->sampler_scratch, out};
    team_run(core->team, run_row, &s, count);
    return OK;
}
