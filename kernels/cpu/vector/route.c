/* The router: each token's scores and choices, and what is counted of them. */
#include "kernels/cpu/vector/declarations.h"

static void add_bias(const Route *op, float *row) {
    const int64_t experts = op->routing.experts;
    for (int64_t i = 0; i < experts; i += LANES)
        store_some(DTYPE_F32, row, i, experts - i,
                   load_some(DTYPE_F32, row, i, experts - i) +
                       load_some(op->dtype, op->bias, i, experts - i));
}

static void take_sigmoids(float *row, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_some(DTYPE_F32, row, i, count - i, sigmoid(load_some(DTYPE_F32, row, i, count - i)));
}

static void take_softmax(float *row, int64_t count) {
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < count; i++)
        largest = row[i] > largest ? row[i] : largest;
    Floats sums = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats term = power_of_two((load_some(DTYPE_F32, row, i, count - i) - largest) * LOG2_E);
        store_some(DTYPE_F32, row, i, count - i, term);
        sums += choose(lane_numbers() < (int32_t)(count - i), term, splat(0));
    }
    const float sum = lane_sum(sums);
    for (int64_t i = 0; i < count; i += LANES)
        store_some(DTYPE_F32, row, i, count - i, load_some(DTYPE_F32, row, i, count - i) / sum);
}

static int64_t best_below(const int64_t *ranks, int64_t count, int64_t limit) {
    int64_t best = -1;
#pragma omp simd reduction(max : best)
    for (int64_t i = 0; i < count; i++)
        best = max64(best, ranks[i] < limit ? ranks[i] : -1);
    return best;
}

static void drop_worst_groups(const Route *op, const float *row, int64_t *ranks) {
    const int64_t groups = op->rule.groups, members = op->routing.experts / groups;
    int64_t group_ranks[ROUTE_MAX_GROUPS], last = INT64_MAX;
    for (int64_t group = 0; group < groups; group++)
        group_ranks[group] = route_group_rank(op, row, group);
    for (int64_t kept = 0; kept < op->rule.kept_groups; kept++)
        last = best_below(group_ranks, groups, last);
    for (int64_t group = 0; group < groups; group++)
        for (int64_t i = 0; group_ranks[group] < last && i < members; i++)
            ranks[group * members + i] = -1;
}

static void choose_experts(const Route *op, const float *row, int32_t *choices) {
    const int64_t experts = op->routing.experts;
    int64_t ranks[ROUTE_MAX_EXPERTS], last = INT64_MAX;
    for (int64_t expert = 0; expert < experts; expert++)
        ranks[expert] = route_rank(route_merit(op, row, expert), expert);
    if (op->rule.kept_groups < op->rule.groups)
        drop_worst_groups(op, row, ranks);
    for (int64_t j = 0; j < op->routing.chosen; j++) {
        last = best_below(ranks, experts, last);
        choices[j] = route_ranked_number(last);
    }
}

void VARIANT(route_forward)(const Route *op) {
    const Routing *routing = &op->routing;
    const int64_t experts = routing->experts, chosen = routing->chosen;
#pragma omp parallel for if (routing->tokens * experts * chosen > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < routing->tokens; t++) {
        float *row = routing->scores + t * experts;
        int32_t *choices = routing->choices + t * chosen;
        if (routing_is_padding(routing, t)) {
            for (int64_t j = 0; j < chosen && !op->has_chosen; j++)
                choices[j] = NOT_ROUTED;
            continue;
        }
        if (op->bias)
            add_bias(op, row);
        if (op->rule.sigmoid)
            take_sigmoids(row, experts);
        if (!op->has_chosen)
            choose_experts(op, row, choices);
        if (!op->rule.sigmoid)
            take_softmax(row, experts);
        const float factor = (float)op->rule.scale / route_divisor(op, t);
        for (int64_t j = 0; j < chosen; j++)
            op->weights[t * chosen + j] = row[choices[j]] * factor;
    }
}

/* A softmax passes a part of every score's gradient to every logit. */
static void softmax_gradient(const Route *op, int64_t t, float weighted, float *d_row) {
    const Routing *routing = &op->routing;
    const int64_t experts = routing->experts, sequence = routing_sequence(routing, t);
    const float *row = routing->scores + t * experts;
    float mean = op->rule.rescale ? 0 : weighted;
    if (routing->counts) {
        const float factor = route_balance_gradient(op, sequence);
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < experts; i++) {
            d_row[i] = factor * routing->counts[sequence * experts + i];
            mean += row[i] * d_row[i];
        }
    }
#pragma omp simd
    for (int64_t i = 0; i < experts; i++)
        d_row[i] = row[i] * (d_row[i] - mean);
}

static void logit_gradient(const Route *op, int64_t t, float *d_row) {
    const Routing *routing = &op->routing;
    const float weighted = route_weighted_gradient(op, t);
    const float spread = op->rule.rescale ? weighted / route_divisor(op, t) : 0;
    if (!op->rule.sigmoid)
        softmax_gradient(op, t, weighted, d_row);
    for (int64_t j = t * routing->chosen; j < (t + 1) * routing->chosen; j++) {
        const int64_t expert = routing->choices[j];
        d_row[expert] +=
            route_choice_gradient(op, j, routing->scores[t * routing->experts + expert], spread);
    }
}

void VARIANT(route_backward)(const Route *op) {
    const int64_t tokens = op->routing.tokens, experts = op->routing.experts;
#pragma omp parallel for if (tokens * experts > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < tokens; t++) {
        float d_row[ROUTE_MAX_EXPERTS];
        memset(d_row, 0, (size_t)experts * sizeof(float));
        if (!routing_is_padding(&op->routing, t))
            logit_gradient(op, t, d_row);
        for (int64_t i = 0; i < experts; i += LANES)
            store_some(op->dtype, op->d_logits, t * experts + i, experts - i,
                       load_some(DTYPE_F32, d_row, i, experts - i));
    }
}

void VARIANT(balance_tally)(const BalanceTerms *op) {
    const Routing *routing = &op->routing;
    const int64_t experts = routing->experts;
#pragma omp parallel for if (routing->tokens * experts > PARALLEL_ELEMENTS)
    for (int64_t sequence = 0; sequence < routing->sequences; sequence++) {
        float *counts = routing->counts + sequence * experts;
        float *sums = op->score_sums + sequence * experts;
        memset(counts, 0, (size_t)experts * sizeof(float));
        memset(sums, 0, (size_t)experts * sizeof(float));
        for (int64_t t = routing_begin(routing, sequence); t < routing_end(routing, sequence);
             t++) {
            for (int64_t j = t * routing->chosen; j < (t + 1) * routing->chosen; j++)
                counts[routing->choices[j]]++;
#pragma omp simd
            for (int64_t i = 0; i < experts; i++)
                sums[i] += routing->scores[t * experts + i];
        }
    }
}

void VARIANT(balance_add)(const BalanceTerms *op) {
    const Routing *routing = &op->routing;
    for (int64_t i = 0; routing->counts && i < routing->sequences * routing->experts; i++)
        op->totals[0] += routing_balance_factor(routing, i / routing->experts) *
                         routing->counts[i] * op->score_sums[i];
    for (int64_t expert = 0; expert < routing->experts; expert++)
        op->totals[1 + expert] += op->sizes[expert];
}
