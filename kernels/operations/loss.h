/* Cross-entropy, and the totals that a step's losses go into. operations.h has the conventions. */
#pragma once

#include "kernels/operations/loss_scale.h"
#include "kernels/operations/operations.h"

/* What a row's loss needs from one part of a split vocabulary. */
typedef struct {
    float max;          /* −∞ for an empty part */
    float sum;          /* of exp(logit − max); 0 for an empty part */
    float target_logit; /* 0 unless the target is in this part */
} LogitStatistics;

enum { TARGET_MASKED = -1 };

/* Columns 0 to classes − 1 of `logits` are ids first_id onwards; the rest are padding, which is
 * never read.
 *
 * logit_statistics writes statistics[0 .. tokens) for these columns and changes nothing else.
 *
 * cross_entropy writes each row's loss, 0 if masked, and overwrites the whole row, padding too,
 * with (softmax − one-hot) · scale · the row's weight, or with zeros if masked. Losses are not
 * weighted. With parts = 0 these columns are the whole vocabulary; otherwise `statistics` holds
 * every part's, this one's included. A NaN logit gives a NaN loss.
 *
 * score_targets writes the same losses and leaves the logits alone. A row's hit is 1 if its target
 * is among these columns and is the lowest id with the whole vocabulary's largest logit, and
 * otherwise 0. */
typedef struct {
    DType dtype;
    int64_t tokens, first_id, classes, stride, parts; /* classes may be 0 in a part */
    float scale;
    void *logits;                /* [tokens, stride] */
    const int32_t *targets;      /* [tokens]: an id or TARGET_MASKED */
    LogitStatistics *statistics; /* [parts, tokens] */
    float *losses;               /* [tokens] */
    float *hits;                 /* [tokens]; for score_targets only, as is `part` */
    int64_t part;                /* which row of `statistics` is these columns' */
    float z_loss; /* cross_entropy multiplies the softmax by 1 + 2 · z_loss · log Σ exp(logit) */
    const float *weights; /* [tokens], or NULL for 1; for cross_entropy only */
    /* Where the logits have been through a soft cap c, cross_entropy multiplies each gradient by
     * its slope, max(1 − (logit / c)², 0). 0 for none. */
    float soft_cap;
    /* Two counts on the device, or NULL. The scale is multiplied by the first over the second. */
    const double *ratio;
    const float *loss_scale; /* multiplies `scale`; see loss_scale.h */
} CrossEntropy;

HOST_DEVICE float cross_entropy_row_scale(const CrossEntropy *op, int64_t token) {
    float scale = op->scale * loss_scale_of(op->loss_scale);
    if (op->ratio && op->ratio[1] > 0)
        scale *= (float)(op->ratio[0] / op->ratio[1]);
    return op->weights ? scale * op->weights[token] : scale;
}

/* A term of an objective beside its loss, or anything else that it reports. */
typedef struct {
    double sum, count, hits;
} NamedSum;

enum { MAX_NAMED_SUMS = 3 };

/* What a step adds up, on each rank and then across ranks as F64 values. */
typedef struct {
    double loss, targets, gradient_squares;
    double hits; /* targets that were the model's first choice; training need not count them */
    NamedSum named[MAX_NAMED_SUMS];
} StepTotals;

/* The F64 values of totals that use only so many of the named sums. */
HOST_DEVICE int64_t step_totals_values(int named_sums) {
    return (
        int64_t)((sizeof(StepTotals) - (size_t)(MAX_NAMED_SUMS - named_sums) * sizeof(NamedSum)) /
                 sizeof(double));
}

/* totals->loss += Σ losses; totals->targets += the number of targets that are not masked;
 * totals->hits += Σ hits. */
typedef struct {
    int64_t tokens;
    const float *losses;    /* [tokens]; NULL adds neither losses nor targets */
    const int32_t *targets; /* [tokens] */
    StepTotals *totals;
    const float *hits; /* [tokens], or NULL */
    NamedSum *named;   /* if given, it gets the three sums in place of `totals` */
} LossSum;

HOST_DEVICE void loss_sum_add(const LossSum *op, double loss, double targets, double hits) {
    *(op->named ? &op->named->sum : &op->totals->loss) += loss;
    *(op->named ? &op->named->count : &op->totals->targets) += targets;
    *(op->named ? &op->named->hits : &op->totals->hits) += hits;
}
