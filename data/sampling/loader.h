/* One data rank's micro-batches, read ahead on a thread.
 *
 * Row r of a global batch goes to data rank r modulo the number of them. Where a rank's rows do not
 * fill its micro-batches, the rest are masked: their targets are all NO_TARGET. A file that changes
 * is a failure of the first micro-batch that could hold anything of it.
 */
#pragma once

#include "data/sampling/rows.h"
#include "data/sampling/sampler.h"

/* A micro-batch is these arrays, each [rows · the step's seq_len], and then [rows] lengths: the
 * tokens before each row's padding. All arrays but one are a Row's. */
enum {
    LOADER_INPUTS,
    LOADER_TARGETS,
    LOADER_ORDER, /* the positions, sorted by input and then by position */
    LOADER_STARTS,
    LOADER_ENDS,
    LOADER_ARRAYS,
};

typedef struct {
    const Phase *phase;
    int64_t first_step, last_step;
    int64_t rows; /* of a micro-batch */
    int rank, ranks;
    double timeout;
    bool counts_targets; /* for which it reads a step of several micro-batches twice */
} LoaderSettings;

typedef struct {
    int64_t seq_len;
    int64_t step_targets; /* in all of this rank's micro-batches of the step, if it counts them */
} LoadedBatch;

static inline int64_t loader_batch_elements(int64_t rows, int64_t seq_len) {
    return rows * (LOADER_ARRAYS * seq_len + 1);
}

typedef struct Loader Loader;

/* The memory that a loader of such micro-batches takes. */
int64_t loader_bytes(int64_t rows, int64_t seq_len);

/* `sources` has the rows of each of the phase's sources that has a weight. They belong to the
 * loader's thread until it stops, and the phase must last as long. */
Status loader_start(Rows *sources, const LoaderSettings *settings, Loader **loader);
void loader_stop(Loader *loader);

/* Copies the next micro-batch to `to`. */
Status loader_next(Loader *loader, int32_t *to, LoadedBatch *loaded);
