// Chooses a token from each row of logits, as SamplingRows in kernels/interface.py defines it.
//
// Nothing is sorted. A vector pass finds a floor that a filter's threshold cannot be under, and
// only the tokens above it are searched.
#include <math.h>
#include <stdlib.h>

#include "reserve.h"
#include "state.h"

// The noise spans less than 20, so a token this far below the best cannot win, and even a million
// of them hold less mass than a float32 top_p can tell from none.
#define REACH 32
#define STRETCH (32 * LANES)
#define BUCKET_BITS 10

typedef struct {
    float x;
    float weight;  // 1 for top-k, its unnormalised probability for top-p
} Candidate;

typedef struct {
    const float *logits;
    int vocab;
    float temperature;
    float top;                      // the largest x, where x = logit / temperature
    Candidate *candidates, *spare;  // room for every token in each
} Row;

INLINE vec logits_at(const Row *row, int token) {
    return vec_load_first(row->logits + token, row->vocab - token, -INFINITY);
}

INLINE vec x_at(const Row *row, int token) { return logits_at(row, token) / row->temperature; }

// Each lane's largest logit in a stretch, which is never a NaN.
static vec stretch_tops(const Row *row, int start) {
    vec tops = vec_splat(-INFINITY);
    for (int token = start; token < MIN(row->vocab, start + STRETCH); token += LANES)
        tops = vec_max(logits_at(row, token), tops);
    return tops;
}

static int first_largest(const Row *row) {
    float top = -INFINITY;
    int where = 0;
    for (int start = 0; start < row->vocab; start += STRETCH) {
        float largest = vec_largest(stretch_tops(row, start));
        if (largest > top) top = largest, where = start;
    }
    while (where < row->vocab && row->logits[where] != top) where++;
    return where < row->vocab ? where : 0;
}

// An integer that falls as x rises.
static uint32_t rank_key(float x) {
    uint32_t bits;
    x += 0.0f;  // -0 ties with +0
    memcpy(&bits, &x, sizeof bits);
    return bits ^ (bits >> 31 ? 0 : 0x7fffffff);
}

// The largest x such that the candidates at or above it weigh `target` or more; failing that, the
// least. Each round buckets those still in question, and keeps the bucket that reaches the target.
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

// Appends the lanes in which x is at least `floor`, and gives the new count.
INLINE int append(const Row *row, int count, vec x, vec weights, float floor) {
    for (int i = 0; i < LANES; i++) {
        row->candidates[count] = (Candidate){x[i], weights[i]};
        count += x[i] >= floor;
    }
    return count;
}

INLINE vec mass(const Row *row, vec x) { return vec_exp2((x - row->top) * LOG2_E); }

static int collect(const Row *row, float floor, bool by_mass) {
    int count = 0;
    for (int token = 0; token < row->vocab; token += LANES) {
        vec x = x_at(row, token);
        if (vec_any(x >= floor))
            count = append(row, count, x, by_mass ? mass(row, x) : vec_splat(1), floor);
    }
    return count;
}

static float raise_to_top_k(const Row *row, float floor, int top_k) {
    // The k-th largest of some tokens is no more than the k-th largest of all.
    int count = 0;
    for (int start = 0; start < row->vocab; start += STRETCH) {
        vec tops = stretch_tops(row, start) / row->temperature;
        count = append(row, count, tops, vec_splat(1), floor);
    }
    if (count >= top_k) floor = find_threshold(row->candidates, count, top_k, row->spare);
    return find_threshold(row->candidates, collect(row, floor, false), top_k, row->spare);
}

static float raise_to_top_p(const Row *row, float floor, float top_p) {
    double total = 0;
    for (int start = 0; start < row->vocab; start += STRETCH) {
        vec part = vec_splat(0);
        for (int token = start; token < MIN(row->vocab, start + STRETCH); token += LANES) {
            vec x = x_at(row, token);
            part += vec_select(x >= floor, mass(row, x), vec_splat(0));
        }
        total += vec_total(part);
    }
    // Tokens under this share could not make up what is dropped even if all were that large.
    float share = (float)((1 - top_p) * total / row->vocab);
    floor = MAX(floor, row->top + logf(MIN(share, 1)));
    return find_threshold(row->candidates, collect(row, floor, true), total * top_p, row->spare);
}

static uint64_t mix64(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

INLINE uvec mix32(uvec h) {
    h = (h ^ h >> 16) * 0x85EBCA6B;
    h = (h ^ h >> 13) * 0xC2B2AE35;
    return h ^ h >> 16;
}

static int draw(const Row *row, float floor, uint64_t key) {
    uvec tokens;
    for (int i = 0; i < LANES; i++) tokens[i] = i;
    int winner = 0;
    float best = -INFINITY, bar = row->top - 3;  // the winner scores more: no noise is below -3
    for (int token = 0; token < row->vocab; token += LANES, tokens += LANES) {
        uvec h = mix32(mix32((uint32_t)key ^ tokens * 0x9E3779B1) + (uint32_t)(key >> 32));
        vec u = (__builtin_convertvector((ivec)(h >> 9), vec) + 0.5f) * 0x1p-23f;
        // The noise is at most -log(1 - u), and a float's bits, read as an integer, bound its
        // logarithm. That spares nearly every token the two real ones.
        vec most = (127.1f - __builtin_convertvector((ivec)(1 - u), vec) * 0x1p-23f) * 0.7f;
        vec x = x_at(row, token);
        ivec hopeful = (x >= floor) & (x + most >= bar);
        if (!vec_any(hopeful)) continue;
        for (int i = 0; i < LANES; i++) {
            float score = hopeful[i] ? x[i] - logf(-logf(u[i])) : -INFINITY;
            if (score > best) best = score, winner = token + i, bar = MAX(bar, score);
        }
    }
    return winner;
}

typedef struct {
    const float *logits;
    int64_t stride;
    int vocab;
    const int32_t *rows, *positions;
    const SamplingRows *params;
    Candidate *scratch;  // [threads, 2, room]
    size_t room;
    int32_t *out;
} Sampling;

static int sample_row(const Sampling *s, int index, Candidate *scratch) {
    const SamplingRows *params = s->params;
    Row row = {s->logits + index * s->stride, s->vocab, .candidates = scratch,
               .spare = scratch + s->room};
    int at = s->rows[index], greedy = first_largest(&row);
    if (at < 0 || !(params->temperature[at] > 0)) return greedy;
    row.temperature = params->temperature[at];
    row.top = row.logits[greedy] / row.temperature;
    if (!isfinite(row.top)) return greedy;

    float floor = row.top - REACH;
    if (params->top_k[at] > 0 && params->top_k[at] < s->vocab)
        floor = raise_to_top_k(&row, floor, params->top_k[at]);
    if (params->top_p[at] < 1) floor = raise_to_top_p(&row, floor, params->top_p[at]);
    if (params->min_p[at] > 0) floor = MAX(floor, row.top + logf(MIN(params->min_p[at], 1)));
    uint64_t step = (uint64_t)s->positions[index] * 0x9E3779B97F4A7C15;
    return draw(&row, floor, mix64((uint64_t)params->noise_key[at] + step));
}

static void run_row(const void *job, int index, int thread) {
    const Sampling *s = job;
    s->out[index] = sample_row(s, index, s->scratch + (size_t)thread * 2 * s->room);
}

Status core_sample(Core *core, const float *logits, int64_t stride, int32_t count, int32_t vocab,
                   const int32_t *rows, const int32_t *positions, const SamplingRows *params,
                   int32_t *out) {
    for (int i = 0; i < count; i++)
        if (rows[i] >= params->num_rows) return BAD_ROW;
    size_t room = (size_t)vocab + 1;  // `append` writes one past the end
    size_t bytes = team_size(core->team) * 2 * room * sizeof(Candidate);
    if (bytes > core->sampler_bytes) {
        free(core->sampler_scratch);
        core->sampler_scratch = reserve_bytes(bytes);
        core->sampler_bytes = core->sampler_scratch ? bytes : 0;
        if (!core->sampler_scratch) return NO_MEMORY;
    }
    Sampling s = {logits, stride, vocab, rows, positions, params, core->sampler_scratch, room, out};
    team_run(core->team, run_row, &s, count);
    return OK;
}
