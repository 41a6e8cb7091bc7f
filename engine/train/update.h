/* The end of a step: the global gradient norm, the decision to clip or skip, and AdamW.
 *
 * All of it is queued, and the decision stays on the device. Offloaded masters and moments pass
 * through a double buffer: while one chunk is updated, the next comes up and the last goes down.
 */
#pragma once

#include "engine/telemetry/statistics.h"
#include "engine/train/param_groups.h"

typedef struct {
    void *arrays[STATE_KIND_COUNT];
    Event *arrived, *updated, *left;
} OptimizerSlot;

typedef struct {
    const State *state;
    StepTotals *totals; /* on the device, as is step_state */
    StepState *step_state;
    OptimizerSlot slots[2];
    int64_t chunk; /* elements a slot */
} Optimizer;

typedef struct {
    double lr, beta1, beta2, epsilon, clip, spike_factor;
    const TensorRule *rules; /* by tensor */
    double nominal_targets;
    uint64_t key; /* the step's own, for stochastic rounding */
    const Statistics *statistics;
} Update;

void optimizer_lay_out(Optimizer *optimizer, const State *state, Arena *arena);

/* Takes the counts and the typical norm, which a checkpoint carries. */
Status optimizer_start(Optimizer *optimizer, const StepState *carried);

/* Call it once STREAM_COMPUTE sees the step's gradients. When that stream has passed it, all the
 * state is up to date. */
void optimizer_step(Optimizer *optimizer, const Update *update);
