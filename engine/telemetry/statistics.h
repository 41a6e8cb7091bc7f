/* --statistics: measures of the weights, the gradients and AdamW's moments, taken as the optimizer
 * passes over them. Of the ranks that hold the same values one counts them, so the ranks' results
 * combine to the logical model's. */
#pragma once

#include "engine/cli/options/options.h"
#include "shard/parallel/state.h"

/* The kinds of state, and then the gradients. */
enum { MEASURED_GRADIENTS = STATE_KIND_COUNT, MEASURED_COUNT };

typedef struct {
    Measures of[MEASURED_COUNT];
} StepMeasures;

typedef struct {
    const State *state;
    int64_t wanted;        /* STATISTICS_ bits */
    StepMeasures *totals;  /* on the device */
    StepMeasures *results; /* [slots] in host memory */
    int slots;
} Statistics;

/* `slots` steps' results may be on their way at once. */
void statistics_lay_out(Statistics *statistics, const State *state, int64_t wanted, int slots,
                        Arena *arena);

/* On STREAM_COMPUTE, around and during an update. `arrays` is where the piece's state now lies. */
void statistics_begin(const Statistics *statistics);
void statistics_add(const Statistics *statistics, const Piece *piece,
                    void *const arrays[STATE_KIND_COUNT]);
void statistics_end(const Statistics *statistics, int64_t step);

/* This rank's, once the step has ended; zeros for what was not wanted. */
StepMeasures statistics_result(const Statistics *statistics, int64_t step);
