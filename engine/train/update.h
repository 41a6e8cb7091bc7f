/* The end of a step: the global gradient norm, the decision to clip or skip, and each parameter
 * group's optimizer.
 *
 * All of it is queued, and the decision stays on the device. Offloaded state passes through a
 * double buffer: while one chunk is updated, the next comes up and the last goes down.
 */
#pragma once

#include "engine/telemetry/statistics.h"
#include "engine/train/param_groups.h"
#include "models/sharded_model.h"

typedef struct {
    OptimizerSettings optimizer;
    double clip, spike_factor; /* as StepDecide has them */
    double loss_scale;         /* a fixed one, AUTO for one that moves, or 0 for none */
} UpdateSettings;

typedef struct {
    void *slots[MAX_STATE_SLOTS];
    Event *arrived, *updated, *left;
} OffloadBuffer;

typedef struct {
    const State *state;
    const Optimizer *optimizer;
    OffloadBuffer buffers[2];
    int64_t chunk; /* elements a buffer, even if there is none */
} UpdatedGroup;

/* An optimizer that trains some of the groups. */
typedef struct {
    const Optimizer *optimizer;
    void *workspace;
} UpdateRule;

enum { MAX_UPDATE_RULES = 2 }; /* the one that was asked for, and one for what it leaves */

typedef struct {
    UpdateSettings settings;
    const ParamOptions *options; /* by tensor */
    const Statistics *statistics;
    UpdatedGroup groups[MAX_PARAM_GROUPS]; /* those that train, on any rank; one at least */
    int group_count;
    UpdateRule rules[MAX_UPDATE_RULES];
    int rule_count;
    StepTotals *totals; /* on the device, as is step_state */
    StepState *step_state;
} Updater;

void updater_lay_out(Updater *updater, const UpdateSettings *settings, const ParamGrouping *trained,
                     const ShardedModel *model, const Statistics *statistics, Arena *arena);
/* Takes one that is zeroed too. */
void updater_free(Updater *updater);

/* On the device, as a backward pass takes it; NULL in a run that does not scale its loss. */
const float *updater_loss_scale(const Updater *updater);

/* Takes the counts, the typical norm and the loss scale, which a checkpoint carries. */
Status updater_start(Updater *updater, const StepState *counts);

/* Call it once STREAM_COMPUTE sees the step's gradients, which were divided by `nominal_count`.
 * Turns the totals, with that many of their named sums, into the step's state. */
void updater_clip(const Updater *updater, double nominal_count, int named_sums);
/* `key` is the step's own, for stochastic rounding. When STREAM_COMPUTE has passed it, all the
 * state is up to date. */
void updater_apply(const Updater *updater, double lr, uint64_t key);
