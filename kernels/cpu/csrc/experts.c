// A mixture of experts: each token goes through the few MLPs that a router picks for it.
//
// A token's results are kept apart and then summed in the order of its choices, so that its bits
// do not depend on which other tokens chose the same experts.
#include "experts.h"

#include <math.h>

MixtureSize mixture_size_with(MixtureSize size, const MixExperts *op) {
    return (MixtureSize){MAX(size.experts, op->experts), MAX(size.per_token, op->chosen.width),
                         MAX(size.width, op->gate_up->outputs), MAX(size.hidden, op->out.width)};
}

Mixture mixture_create(const Multiplier *multiplier, Arena *arena, MixtureSize size) {
    size_t choices = (size_t)SLICE_TOKENS * size.per_token;
    Mixture m = {.multiplier = multiplier};
    m.ends = arena_take(arena, size.experts * sizeof(int));
    m.matmuls = arena_take(arena, size.experts * sizeof(Matmul));
    m.places = arena_take(arena, choices * sizeof(int));
    m.tokens = arena_take(arena, choices * sizeof(int));
    m.gated = take_rows(arena, choices, size.width);
    m.results = take_rows(arena, choices, size.hidden);
    m.rounded = take_rows(arena, choices, rounded_width(MAX(size.width, size.hidden)));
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
void route_token(const Route *op, int row) {
    float *scores = row_at(op->scores, row), *weights = row_at(op->weights, row);
    float total = exponentiate(scores, op->scores.width), chosen_total = 0;
    for (int k = 0; k < op->chosen.width; k++) {
        int best = 0;
        for (int expert = 1; expert < op->scores.width; expert++)
            if (scores[expert] > scores[best]) best = expert;
        row_at(op->chosen, row)[k] = (float)best;
        chosen_total += weights[k] = scores[best];
        scores[best] = -1;
    }
    for (int k = 0; k < op->chosen.width; k++) weights[k] /= op->normalise ? chosen_total : total;
}

static int expert_of(const MixExperts *op, int choice) {
    return (int)row_at(op->chosen, choice / op->chosen.width)[choice % op->chosen.width];
}

static void sort_choices(const Mixture *m, const MixExperts *op, int choices) {
    memset(m->ends, 0, op->experts * sizeof(int));
    for (int choice = 0; choice < choices; choice++) m->ends[expert_of(op, choice)]++;
    for (int expert = 0, start = 0; expert < op->experts; expert++) {
        int size = m->ends[expert];
        m->ends[expert] = start;
        start += size;
    }
    for (int choice = 0; choice < choices; choice++) {
        m->places[choice] = m->ends[expert_of(op, choice)]++;
        m->tokens[m->places[choice]] = choice / op->chosen.width;
    }
}

// One job holds the gate_up matmuls of all the experts in use, or else their down matmuls.
static void run_matmuls(const Mixture *m, const MixExperts *op, bool down, int count) {
    Team *team = m->multiplier->team;
    Rows x = down ? round_inputs(team, op->down, m->gated, count * op->chosen.width, m->rounded)
                  : round_inputs(team, op->gate_up, op->x, count, m->rounded);
    int used = 0;
    for (int expert = 0, start = 0; expert < op->experts; start = m->ends[expert++]) {
        if (m->ends[expert] == start) continue;
        Rows gated = rows_from(m->gated, start), results = rows_from(m->results, start);
        m->matmuls[used++] = (Matmul){
            .op = down ? (Linear){&op->down[expert], rows_from(x, start), results, false}
                       : (Linear){&op->gate_up[expert], x, gated, false},
            .picks = down ? NULL : m->tokens + start,
            .count = m->ends[expert] - start,
        };
    }
    matmul_many(m->multiplier, m->matmuls, used);
}

typedef struct {
    const Mixture *mixture;
    const MixExperts *op;
} Combine;

static void combine(const void *argument, int token, int thread) {
    const Combine *job = argument;
    const MixExperts *op = job->op;
    const int *places = job->mixture->places + token * op->chosen.width;
    float *out = row_at(op->out, token), *weights = row_at(op->weights, token);
    for (int i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES) {
        vec sum = op->accumulate ? vec_load_first(out + i, left, 0) : vec_splat(0);
        for (int k = 0; k < op->chosen.width; k++) {
            vec result = vec_load_first(row_at(job->mixture->results, places[k]) + i, left, 0);
            sum = vec_fma(result, vec_splat(weights[k]), sum);
        }
        vec_store_first(out + i, sum, left);
    }
}

void mixture_run(const Mixture *m, const MixExperts *op, int count) {
    sort_choices(m, op, count * op->chosen.width);
    run_matmuls(m, op, false, count);
    run_matmuls(m, op, true, count);
    team_run(m->multiplier->team, combine, &(Combine){m, op}, count);
}
