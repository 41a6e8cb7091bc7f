/* The operations that take tokens to the experts that they choose, and back. operations.h's rules
 * hold. */
#pragma once

#include "kernels/operations/loss_scale.h"
#include "kernels/operations/operations.h"

enum { ROUTE_MAX_EXPERTS = 1024, ROUTE_MAX_GROUPS = 32 };
/* Every choice and place of a token that is padding. */
enum { NOT_ROUTED = -1 };

/* How a token's logits give its experts and their weights. */
typedef struct {
    bool sigmoid; /* each logit's sigmoid is its score, rather than the softmax of all */
    bool rescale; /* the chosen scores are divided by their sum */
    double scale; /* and then multiplied by this, which gives the weights */
    /* With sigmoid scores: the experts form equal groups of two or more, which rank by the sum of
     * their best two, and only the best `kept_groups` are chosen from. Both may be 0. */
    int64_t groups, kept_groups;
} RouteRule;

/* `tokens` tokens of a batch, from its `first` on, and their experts. */
typedef struct {
    int64_t tokens, experts, chosen;
    int64_t first, sequences, seq_len;
    const int32_t *lengths; /* [sequences]: the tokens before each one's padding; NULL for all */
    float *scores;          /* [tokens, experts] */
    int32_t *choices;       /* [tokens, chosen], the best first */
    /* [sequences, experts]: how many of a sequence's tokens chose each expert. With those of all
     * its n tokens, its balance term is experts · Σ (count / n) · (the mean score). NULL for no
     * such term, as with sigmoid scores. */
    float *counts;
    /* Or NULL. With it the sequences lie end to end, and the padding follows the last: it has
     * [sequences + 1] entries, where each starts and then where the last ends. */
    const int32_t *bounds;
} Routing;

HOST_DEVICE int64_t routing_start(const Routing *routing, int64_t sequence) {
    return routing->bounds ? routing->bounds[sequence] : sequence * routing->seq_len;
}

/* Of token t, unless that is padding. */
HOST_DEVICE int64_t routing_sequence(const Routing *routing, int64_t t) {
    const int64_t token = routing->first + t;
    if (!routing->bounds)
        return token / routing->seq_len;
    int64_t low = 0, high = routing->sequences;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (routing->bounds[middle] <= token)
            low = middle;
        else
            high = middle;
    }
    return low;
}

HOST_DEVICE int64_t routing_length(const Routing *routing, int64_t sequence) {
    if (routing->bounds)
        return routing->bounds[sequence + 1] - routing->bounds[sequence];
    return routing->lengths ? routing->lengths[sequence] : routing->seq_len;
}

HOST_DEVICE bool routing_is_padding(const Routing *routing, int64_t t) {
    int64_t token = routing->first + t;
    if (routing->bounds)
        return token >= routing->bounds[routing->sequences];
    return token % routing->seq_len >= routing_length(routing, token / routing->seq_len);
}

/* A sequence's tokens, without its padding, are those t from the first to below the second. */
HOST_DEVICE int64_t routing_begin(const Routing *routing, int64_t sequence) {
    return max64(routing_start(routing, sequence) - routing->first, 0);
}

HOST_DEVICE int64_t routing_end(const Routing *routing, int64_t sequence) {
    return min64(routing_start(routing, sequence) + routing_length(routing, sequence) -
                     routing->first,
                 routing->tokens);
}

/* A sequence's balance term is this times Σ count · score, over its tokens and the experts. */
HOST_DEVICE double routing_balance_factor(const Routing *routing, int64_t sequence) {
    double length = (double)max64(routing_length(routing, sequence), 1);
    return (double)routing->experts / (length * length);
}

/* The forward pass finds logits in `scores`, adds the bias, and replaces them with the scores. It
 * writes the choices and their weights. Experts rank by logit under a softmax, and otherwise by
 * score plus selection bias; NaN ranks first, and of equals the lower number. Padding's scores and
 * weights are left alone.
 *
 * The backward pass reads all that, and writes the logits' gradient, which is zero for padding. */
typedef struct {
    DType dtype;
    Routing routing;
    RouteRule rule;
    const void *bias;            /* [experts], or NULL */
    const float *selection_bias; /* [experts], or NULL */
    bool has_chosen;             /* the choices are read rather than written */
    float *weights;              /* [tokens, chosen] */
    const float *d_weights;
    const double *d_balance; /* the gradient of each sequence's balance term, if there are counts */
    const float *loss_scale; /* multiplies that; see loss_scale.h */
    void *d_logits;          /* [tokens, experts] */
} Route;

/* The balance term's gradient by a score is this times the count of the score's expert. */
HOST_DEVICE float route_balance_gradient(const Route *op, int64_t sequence) {
    return (float)(*op->d_balance * loss_scale_of(op->loss_scale) *
                   routing_balance_factor(&op->routing, sequence));
}

/* Larger for what ranks first. No two are equal, whatever the values, so choices are always
 * distinct experts. */
HOST_DEVICE int64_t route_rank(float value, int64_t number) {
    int32_t bits;
    value += 0.0f; /* −0 becomes 0 */
    memcpy(&bits, &value, sizeof bits);
    int64_t order = (bits & INT32_MAX) > 0x7F800000 ? INT32_MAX
                    : bits < 0                      ? bits ^ INT32_MAX
                                                    : bits;
    return (order - INT32_MIN + 1) * ROUTE_MAX_EXPERTS - 1 - number;
}

HOST_DEVICE int32_t route_ranked_number(int64_t rank) {
    return (int32_t)(ROUTE_MAX_EXPERTS - 1 - rank % ROUTE_MAX_EXPERTS);
}

/* What an expert ranks by, from a token's logits under a softmax, and otherwise its scores. */
HOST_DEVICE float route_merit(const Route *op, const float *row, int64_t expert) {
    return op->selection_bias ? row[expert] + op->selection_bias[expert] : row[expert];
}

HOST_DEVICE int64_t route_group_rank(const Route *op, const float *row, int64_t group) {
    const int64_t members = op->routing.experts / op->rule.groups;
    float best = -INFINITY, second = -INFINITY;
    for (int64_t expert = group * members; expert < (group + 1) * members; expert++) {
        float merit = route_merit(op, row, expert);
        second = fmaxf(second, fminf(best, merit));
        best = fmaxf(best, merit);
    }
    return route_rank(best + second, group);
}

/* What a token's chosen scores are divided by. */
HOST_DEVICE float route_divisor(const Route *op, int64_t t) {
    const Routing *routing = &op->routing;
    if (!op->rule.rescale)
        return 1;
    float sum = 1e-20f; /* sigmoids may all be 0 */
    for (int64_t j = t * routing->chosen; j < (t + 1) * routing->chosen; j++)
        sum += routing->scores[t * routing->experts + routing->choices[j]];
    return sum;
}

/* Σ weight · d_weight over a token's choices. */
HOST_DEVICE float route_weighted_gradient(const Route *op, int64_t t) {
    float sum = 0;
    for (int64_t j = t * op->routing.chosen; j < (t + 1) * op->routing.chosen; j++)
        sum += op->weights[j] * op->d_weights[j];
    return sum;
}

/* What choice j of all adds to the gradient of its own logit. `spread` is that sum over the
 * divisor where weights are rescaled, and otherwise 0. */
HOST_DEVICE float route_choice_gradient(const Route *op, int64_t j, float score, float spread) {
    return (op->weights[j] * op->d_weights[j] - score * spread) *
           (op->rule.sigmoid ? 1 - score : 1);
}

/* A factor for each expert. The forward pass follows route_forward, and multiplies each weight by
 * that of its expert; route_backward holds for those weights as it is. The backward pass gives
 * d_scales = or += the sum, over an expert's rows, of d_weight · the weight before that. */
typedef struct {
    Route route;
    DType gradient_dtype; /* the route's dtype or F32 */
    const void *scales;   /* [experts] */
    void *d_scales;       /* [experts] of gradient_dtype */
    bool accumulate;
} RouteScales;

/* What choice j of all adds to the gradient of its expert's factor. */
HOST_DEVICE float route_scale_gradient(const Route *op, int64_t j) {
    const Routing *routing = &op->routing;
    const int64_t t = j / routing->chosen;
    return op->d_weights[j] * routing->scores[t * routing->experts + routing->choices[j]] /
           route_divisor(op, t) * (float)op->rule.scale;
}

/* balance_tally writes the counts of these tokens alone, and `score_sums`.
 *
 * balance_add takes the counts of whole sequences. It adds these tokens' part of all the balance
 * terms to totals[0], if there are counts, and sizes[e] to totals[1 + e]. */
typedef struct {
    Routing routing;
    float *score_sums;    /* [sequences, experts]: over a sequence's tokens */
    const int32_t *sizes; /* [experts] */
    double *totals;       /* [1 + experts] */
} BalanceTerms;

/* A stable sort by expert, which leaves NOT_ROUTED out. */
typedef struct {
    int64_t count, experts; /* count is below 2^31 */
    const int32_t *choices; /* [count] */
    int32_t *places;        /* [count]: each one's place in the sorted order */
    int32_t *sizes;         /* [experts]: how many there are of each */
} SortChoices;

/* sorted[places[t, j]] = in[t]. Its backward pass is a combine_forward without weights. */
typedef struct {
    DType dtype;
    int64_t tokens, chosen, width;
    const int32_t *places; /* [tokens, chosen] */
    const void *in;        /* [tokens, width] */
    void *sorted;          /* [places, width] */
} Dispatch;

/* out[t] = σ(gate[t]) · shared[t] + Σ weights[t, j] · sorted[places[t, j]], summed in that order.
 *
 * The backward pass needs weights. It reads `d_out`, writes `d_weights`, but not for padding, and
 * replaces `sorted`, `shared` and `gate` with their gradients. */
typedef struct {
    DType dtype;
    int64_t tokens, chosen, width;
    const int32_t *places; /* [tokens, chosen] */
    const float *weights;  /* [tokens, chosen], or NULL for 1 */
    void *sorted;          /* [places, width] */
    void *shared;          /* [tokens, width], or NULL for zeros */
    void *gate;            /* [tokens], or NULL for a factor of 1 */
    void *out;             /* [tokens, width]; may be `shared` */
    const void *d_out;     /* [tokens, width] */
    float *d_weights;
} Combine;

/* How many rows a token has among the sorted ones. */
HOST_DEVICE int64_t routed_rows(const int32_t *places, int64_t t, int64_t chosen) {
    return places[t * chosen] == NOT_ROUTED ? 0 : chosen;
}
