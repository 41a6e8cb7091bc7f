/* The seconds that one micro-batch takes in one unit of a model, with the exchanges of activations
 * among tensor, context and expert ranks. Gathers and reductions are state_time.h's. */
#pragma once

#include "engine/plan/time/prices.h"
#include "models/sharded_model.h"

typedef struct {
    double compute;
    double traffic; /* that the compute does not hide */
} Seconds;

static inline void seconds_add(Seconds *sum, Seconds more) {
    sum->compute += more.compute;
    sum->traffic += more.traffic;
}

static inline double seconds_total(Seconds seconds) {
    return seconds.compute + seconds.traffic;
}

typedef struct {
    Seconds forward;
    Seconds again; /* what the backward pass recomputes first */
    /* Zeros below the lowest unit that trains. In training, all of the head's work is here. */
    Seconds backward;
} UnitTime;

/* The model is laid out without a device. Sequences are taken as one document each, and routing as
 * balanced. */
UnitTime unit_time(const Prices *prices, const ShardedModel *model, int unit);
