// A mixture of experts: each token goes through the few MLPs that a router picks for it.
//
// A token's results are kept apart and then summed in the order of its choices, so that its bits
// do not depend on which other tokens chose the same experts.
#include "experts.h"

#include <math.h>

#include "activations.h"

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

// A token's scores. Those of the experts that can no longer be chosen are TAKEN.
typedef struct {
    float *scores;
    float total;  // what they have yet to be divided by
    const float *bias;
} Scores;

#define TAKEN (-1.0f)

// Without a bias the division would not change the order, but for rounding neighbours to a tie.
INLINE float rank_of(const Scores *s, int expert) {
    return s->bias ? s->scores[expert] / s->total + s->bias[expert] : s->scores[expert];
}

static float sum_of_best_two(const Scores *s, int first, int end) {
    float best = -INFINITY, second = -INFINITY;
    for (int expert = first; expert < end; expert++) {
        float rank = rank_of(s, expert);
        second = MAX(MIN(rank, best), second);
        best = MAX(rank, best);
    }
    return best + second;
}

// Drops the worst group until `top_groups` are left. A tie drops the last.
static void keep_best_groups(const Route *op, const Scores *s) {
    const int size = op->scores.width / op->groups;
    float ranks[op->groups];
    for (int g = 0; g < op->groups; g++) ranks[g] = sum_of_best_two(s, g * size, (g + 1) * size);
    for (int left = op->groups; left > op->top_groups; left--) {
        int worst = -1;
        for (int g = 0; g < op->groups; g++)
            if (s->scores[g * size] != TAKEN && (worst < 0 || ranks[g] <= ranks[worst])) worst = g;
        for (int i = 0; i < size; i++) s->scores[worst * size + i] = TAKEN;
    }
}

// A tie goes to the first expert. Even NaN scores give experts that exist.
static int best_expert(const Scores *s, int experts) {
    int best = 0;
    while (s->scores[best] == TAKEN) best++;
    float top = rank_of(s, best);
    for (int expert = best + 1; expert < experts; expert++) {
        float rank = rank_of(s, expert);
        if (rank > top && s->scores[expert] != TAKEN) best = expert, top = rank;
    }
    return best;
}

void route_token(const Route *op, int row) {
    const int experts = op->scores.width;
    float *chosen = row_at(op->chosen, row), *weights = row_at(op->weights, row), chosen_total = 0;
    Scores s = {row_at(op->scores, row), 1, op->selection_bias};
    if (!op->sigmoid) s.total = exponentiate(s.scores, experts);
    for (int i = 0, left = experts; op->sigmoid && left > 0; i += LANES, left -= LANES)
        vec_store_first(s.scores + i, vec_sigmoid(vec_load_first(s.scores + i, left, 0)), left);
    if (op->groups > op->top_groups) keep_best_groups(op, &s);
    for (int k = 0; k < op->chosen.width; k++) {
        int best = best_expert(&s, experts);
        chosen[k] = (float)best;
        chosen_total += weights[k] = s.scores[best];
        s.scores[best] = TAKEN;
    }
    float total = op->normalise ? chosen_total + 1e-20f : s.total;  // every sigmoid may be 0
    for (int k = 0; k < op->chosen.width; k++) {
        weights[k] = weights[k] / total * op->scale;
        if (op->expert_scales) weights[k] *= op->expert_scales[(int)chosen[k]];
    }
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

// One job holds the gate_up matmuls of all the experts in use, or else their down matmuls. The
// experts share their rounded inputs, unless each takes them in an order of its own.
static void run_matmuls(const Mixture *m, const MixExperts *op, bool down, int count) {
    Team *team = m->multiplier->team;
    const Matrix *stack = down ? op->down : op->gate_up;
    const bool ordered = stack->four_bit.has_order;
    Rows x = down ? m->gated : op->x, room = {m->rounded.data, rounded_stride(stack), 0};
    if (!ordered) x = round_inputs(team, stack, x, down ? count * op->chosen.width : count, room);
    int used = 0;
    for (int expert = 0, start = 0; expert < op->experts; start = m->ends[expert++]) {
        if (m->ends[expert] == start) continue;
        Rows out = rows_from(down ? m->results : m->gated, start);
        Matmul *p = &m->matmuls[used++];
        *p = (Matmul){
            .op = {&stack[expert], down ? rows_from(x, start) : x, out, false},
            .picks = down ? NULL : m->tokens + start,
            .count = m->ends[expert] - start,
        };
        if (!ordered) continue;
        p->op.x = round_picked_inputs(team, p->op.matrix, p->op.x, p->picks, p->count,
                                      rows_from(room, start));
        p->picks = NULL;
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
