/* --statistics: measures of the weights, the gradients and Adam's moments, taken as the optimizer
 * passes over them. Of the ranks that hold the same values one counts them, so the ranks' results
 * combine to the logical model's. */
#pragma once

#include "shard/parallel/state.h"

enum { STATISTICS_PARAMETERS = 1, STATISTICS_GRADIENTS = 2, STATISTICS_ADAM = 4 };

enum {
    MEASURED_WEIGHTS,
    MEASURED_EXP_AVG,
    MEASURED_EXP_AVG_SQ,
    MEASURED_GRADIENTS,
    MEASURED_COUNT
};

typedef struct {
    Measures of[MEASURED_COUNT];
} StepMeasures;

typedef struct {
    Device *device;
    int64_t wanted;        /* STATISTICS_ bits */
    StepMeasures *totals;  /* on the device */
    StepMeasures *results; /* [slots] in host memory */
    int slots;
} Statistics;

/* `slots` steps' results may be on their way at once. */
void statistics_lay_out(Statistics *statistics, int64_t wanted, int slots, Arena *arena);

/* On STREAM_COMPUTE, around and during an update. `arrays` is where the piece's slots now lie. */
void statistics_begin(const Statistics *statistics);
void statistics_add(const Statistics *statistics, const State *state, const Piece *piece,
                    void *const arrays[MAX_STATE_SLOTS]);
void statistics_end(const Statistics *statistics, int64_t step);

/* This rank's, once the step has ended; zeros for what was not wanted. */
StepMeasures statistics_result(const Statistics *statistics, int64_t step);
