/* The step_decide operation itself, which is scalar and so shared by every back end. */
#pragma once

#include <math.h>

#include "kernels/operations/update.h"

/* A spike raises the mean too, so that a lasting rise in the norm soon stops being one. */
HOST_DEVICE void step_state_watch_norm(const StepDecide *op) {
    const int64_t steps_to_settle = 10;
    const double least_weight = 0.05;
    StepState *state = op->state;
    double limit = op->spike_factor * state->typical_norm;
    state->spike = limit > 0 && state->averaged >= steps_to_settle && state->gradient_norm > limit;
    state->spikes += state->spike;
    state->skip = state->spike;
    state->averaged++;
    state->typical_norm += ((state->spike ? limit : state->gradient_norm) - state->typical_norm) *
                           fmax(1.0 / (double)state->averaged, least_weight);
}

/* All ranks have the same totals, so an overflow on one moves the scale on all. A step with no
 * target says nothing of the scale. */
HOST_DEVICE void step_state_watch_scale(const StepDecide *op) {
    StepState *state = op->state;
    LossScale *scale = &state->loss_scale;
    const bool finite = state->gradient_norm <= 3e38;
    state->used_loss_scale = scale->value;
    state->overflowed = scale->value > 0 && !finite && fabs(state->loss) <= 3e38;
    state->seeking_scale = state->overflowed && op->moves_loss_scale && !scale->found &&
                           scale->value > LEAST_SOUGHT_LOSS_SCALE;
    if (op->moves_loss_scale && state->targets > 0)
        loss_scale_move(scale, !finite);
}

/* Gradients were scaled by a count known beforehand. The true count of targets is known only now,
 * summed over ranks, so the difference goes into the same factor as clipping, and so does the
 * loss scale. A step with no target has a NaN loss and is skipped like any other that is not
 * finite. */
HOST_DEVICE void step_state_advance(const StepDecide *op) {
    StepState *state = op->state;
    StepTotals *totals = op->totals;
    double recount = op->nominal_targets / totals->targets;
    if (state->loss_scale.value > 0)
        recount /= state->loss_scale.value;
    state->targets = totals->targets;
    state->loss = totals->loss / totals->targets;
    state->gradient_norm = sqrt(totals->gradient_squares) * recount;
    state->skip = !(fabs(state->loss) <= 3e38 && state->gradient_norm <= 3e38);
    state->spike = 0;
    step_state_watch_scale(op);
    if (!state->skip)
        step_state_watch_norm(op);
    state->skipped_steps += state->skip;
    state->updates += 1 - state->skip;

    double clipped = op->clip > 0 ? fmin(1.0, op->clip / (state->gradient_norm + 1e-6)) : 1.0;
    state->gradient_scale = (float)(recount * clipped);
    state->correction1 = (float)(1.0 - pow(op->beta1, (double)state->updates));
    state->correction2 = (float)sqrt(1.0 - pow(op->beta2, (double)state->updates));
    state->totals = *totals;
    totals->loss = totals->targets = totals->gradient_squares = totals->hits = 0;
    for (int i = 0; i < MAX_NAMED_SUMS; i++)
        totals->named[i].sum = totals->named[i].count = totals->named[i].hits = 0;
}
