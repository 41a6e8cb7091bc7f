/* The loss on pairs of preferences (DPO), from each token's log-probability. The arithmetic of a
 * pair is scalar, and so shared by every back end. */
#pragma once

#include <math.h>

#include "kernels/operations/loss.h"

/* Of some of a micro-batch's tokens: those from `first_token` on. */
typedef struct {
    int64_t tokens, first_token;
    int64_t count; /* of documents */
    const int32_t
        *bounds; /* [count + 1], in the micro-batch: each one's start, and the last's end */
} DocumentRuns;

/* Where a document starts among the tokens, or the nearest of their ends. */
HOST_DEVICE int64_t document_run_start(const DocumentRuns *runs, int64_t document) {
    return min64(max64(runs->bounds[document] - runs->first_token, 0), runs->tokens);
}

typedef struct {
    double nll, targets;
} DocumentScore;

/* Writes each document's sum of `nll`, and its number of targets that are not masked. */
typedef struct {
    DocumentRuns documents;
    const float *nll;       /* [tokens] */
    const int32_t *targets; /* [tokens] */
    DocumentScore *scores;  /* [documents] */
} DocumentScores;

/* In the order of --preference-loss's choices. With ρ = log π − log π_reference of an answer, and
 * Δ = ρ_chosen − ρ_rejected, they are −log σ(βΔ), (Δ − 1 / 2β)² and max(0, 1 − βΔ). For IPO each ρ
 * is first divided by its number of targets. */
typedef enum { PREFERENCE_SIGMOID, PREFERENCE_IPO, PREFERENCE_HINGE } PreferenceKind;

/* Of the totals' named sums, in which the rewards βρ are added up. */
enum { SUM_CHOSEN_REWARDS, SUM_REJECTED_REWARDS, PREFERENCE_SUMS };

/* A pair is two documents, the chosen one first. One whose documents are empty is not there. */
typedef struct {
    DocumentRuns documents;
    PreferenceKind kind;
    double beta;
    const DocumentScore *policy, *reference; /* [documents], over all of their tokens */
    /* [tokens], or NULL: the slope of each token's pair's loss by its nll; 0 past the documents. */
    float *weights;
    /* NULL, or they gain each pair's loss, a target, its rewards, and a hit if the chosen answer's
     * is the greater. */
    StepTotals *totals;
} PreferenceLoss;

typedef struct {
    double loss, rewards[2], weights[2];
} PairOutcome;

HOST_DEVICE PairOutcome preference_of_pair(const PreferenceLoss *op, int64_t chosen) {
    PairOutcome pair;
    double delta = 0, slope, shares[2];
    for (int side = 0; side < 2; side++) {
        const DocumentScore *own = &op->policy[chosen + side];
        double ratio = op->reference[chosen + side].nll - own->nll;
        shares[side] = (1 - 2 * side) / (op->kind == PREFERENCE_IPO ? fmax(own->targets, 1.0) : 1);
        delta += shares[side] * ratio;
        pair.rewards[side] = op->beta * ratio;
    }
    double margin = op->beta * delta;
    if (op->kind == PREFERENCE_IPO) {
        slope = 2 * (delta - 0.5 / op->beta);
        pair.loss = slope * slope / 4;
    } else if (op->kind == PREFERENCE_HINGE) {
        slope = margin >= 1 ? 0 : -op->beta;
        pair.loss = margin >= 1 ? 0 : 1 - margin;
    } else {
        slope = -op->beta / (1 + exp(margin));
        pair.loss = fmax(-margin, 0.0) + log1p(exp(-fabs(margin)));
    }
    for (int side = 0; side < 2; side++)
        pair.weights[side] = -slope * shares[side];
    return pair;
}

/* The operation's share for one of `lanes` threads. The first adds to the totals. */
HOST_DEVICE void preference_loss_run(const PreferenceLoss *op, int64_t lane, int64_t lanes) {
    const DocumentRuns *runs = &op->documents;
    for (int64_t chosen = 0; chosen < runs->count; chosen += 2) {
        if (runs->bounds[chosen] == runs->bounds[chosen + 2])
            continue;
        const PairOutcome pair = preference_of_pair(op, chosen);
        for (int side = 0; op->weights && side < 2; side++) {
            const int64_t end = document_run_start(runs, chosen + side + 1);
            for (int64_t t = document_run_start(runs, chosen + side) + lane; t < end; t += lanes)
                op->weights[t] = (float)pair.weights[side];
        }
        if (!op->totals || lane > 0)
            continue;
        op->totals->loss += pair.loss;
        op->totals->targets += 1;
        op->totals->hits += pair.rewards[0] > pair.rewards[1];
        op->totals->named[SUM_CHOSEN_REWARDS].sum += pair.rewards[0];
        op->totals->named[SUM_REJECTED_REWARDS].sum += pair.rewards[1];
    }
    for (int64_t t = document_run_start(runs, runs->count) + lane; op->weights && t < runs->tokens;
         t += lanes)
        op->weights[t] = 0;
}
