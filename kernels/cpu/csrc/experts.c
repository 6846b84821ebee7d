// A mixture of experts: each token goes through the few MLPs that a router picks for it.
//
// A token's results are kept apart and then summed in the order of its choices, so that its bits
// do not depend on which other tokens chose the same experts.
#include "experts.h"

#include <math.h>

Mixture mixture_create(Team *team, Arena *arena, const Shape *s) {
    size_t choices = (size_t)SLICE_TOKENS * s->experts_per_token;
    Mixture m = {team, s->num_experts, s->experts_per_token, .normalise = s->normalise_shares};
    m.ends = arena_take(arena, m.count * sizeof(int));
    m.products = arena_take(arena, m.count * sizeof(Product));
    m.experts = arena_take(arena, choices * sizeof(int));
    m.places = arena_take(arena, choices * sizeof(int));
    m.shares = arena_take(arena, choices * sizeof(float));
    m.tokens = arena_take(arena, choices * sizeof(int));
    m.scores = take_rows(arena, SLICE_TOKENS, m.count);
    m.gated = take_rows(arena, choices, s->expert_width);
    m.results = take_rows(arena, choices, s->hidden_size);
    return m;
}

// Leaves a softmax that is not yet divided by its total, and gives that.
static float exponentiate(float *scores, int count) {
    vec tops = vec_splat(-INFINITY), totals = vec_splat(0);
    for (int i = 0; i < count; i += LANES)
        tops = vec_max(vec_load_first(scores + i, count - i, -INFINITY), tops);
    float top = vec_largest(tops);
    for (int i = 0; i < count; i += LANES) {
        vec weights = vec_exp2((vec_load_first(scores + i, count - i, -INFINITY) - top) * LOG2_E);
        vec_store_first(scores + i, weights, count - i);
        totals += weights;
    }
    return vec_total(totals);
}

// A tie goes to the first expert. Even NaN scores give experts that exist.
static void choose(const void *job, int token, int thread) {
    const Mixture *m = job;
    float *scores = row_at(m->scores, token), *shares = m->shares + token * m->per_token;
    float total = exponentiate(scores, m->count), chosen = 0;
    for (int k = 0; k < m->per_token; k++) {
        int best = 0;
        for (int expert = 1; expert < m->count; expert++)
            if (scores[expert] > scores[best]) best = expert;
        m->experts[token * m->per_token + k] = best;
        chosen += shares[k] = scores[best];
        scores[best] = -1;
    }
    for (int k = 0; k < m->per_token; k++) shares[k] /= m->normalise ? chosen : total;
}

static void sort_choices(const Mixture *m, int choices) {
    memset(m->ends, 0, m->count * sizeof(int));
    for (int choice = 0; choice < choices; choice++) m->ends[m->experts[choice]]++;
    for (int expert = 0, start = 0; expert < m->count; expert++) {
        int size = m->ends[expert];
        m->ends[expert] = start;
        start += size;
    }
    for (int choice = 0; choice < choices; choice++) {
        m->places[choice] = m->ends[m->experts[choice]]++;
        m->tokens[m->places[choice]] = choice / m->per_token;
    }
}

// One job holds the gate_up products of all the experts in use, or else their down products.
static void run_products(const Mixture *m, const Mlp *mlps, Rows in, bool down) {
    int used = 0;
    for (int expert = 0, start = 0; expert < m->count; start = m->ends[expert++]) {
        if (m->ends[expert] == start) continue;
        Rows gated = rows_from(m->gated, start);
        m->products[used++] = (Product){
            .matrix = down ? &mlps[expert].down : &mlps[expert].gate_up,
            .in = down ? gated : in,
            .picks = down ? NULL : m->tokens + start,
            .count = m->ends[expert] - start,
            .out = down ? rows_from(m->results, start) : gated,
            .destination = OVERWRITE,
        };
    }
    matmul_many(m->team, m->products, used);
}

typedef struct {
    const Mixture *mixture;
    int size;
    Rows out;
    Destination destination;
} Blend;

static void blend(const void *job, int token, int thread) {
    const Blend *b = job;
    const Mixture *m = b->mixture;
    float *out = row_at(b->out, token);
    for (int i = 0, left = b->size; left > 0; i += LANES, left -= LANES) {
        vec sum = b->destination == ACCUMULATE ? vec_load_first(out + i, left, 0) : vec_splat(0);
        for (int choice = token * m->per_token; choice < (token + 1) * m->per_token; choice++) {
            vec result = vec_load_first(row_at(m->results, m->places[choice]) + i, left, 0);
            sum = vec_fma(result, vec_splat(m->shares[choice]), sum);
        }
        vec_store_first(out + i, sum, left);
    }
}

void mixture_run(const Mixture *m, const Matrix *router, const Mlp *mlps, Rows in, int count,
                 Rows out, Destination destination) {
    matmul(m->team, router, in, count, m->scores, OVERWRITE);
    team_run(m->team, choose, m, count);
    sort_choices(m, count * m->per_token);
    run_products(m, mlps, in, false);
    run_products(m, mlps, in, true);
    team_run(m->team, blend, &(Blend){m, router->inputs, out, destination}, count);
}
