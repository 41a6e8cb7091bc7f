/* One data rank's micro-batches, read ahead on a thread.
 *
 * Sample r of a global batch goes to data rank r modulo the number of them. Where a rank's rows do
 * not fill its micro-batches, the rest are masked: their targets are all NO_TARGET. Examples that
 * are missing take no room. A file that changes is a failure of the first micro-batch that could
 * hold anything of it.
 */
#pragma once

#include "data/sampling/batch.h"
#include "data/sampling/drop_schedule.h"
#include "data/sampling/rows.h"
#include "data/sampling/sampler.h"

typedef struct {
    const Phase *phase;
    int64_t first_step, last_step;
    BatchFormat format;
    DropSchedule dropping; /* for the counts */
    int rank, ranks;
    double timeout;
    bool counts; /* a step's BatchCounts, for which it reads several micro-batches twice */
} LoaderSettings;

typedef struct Loader Loader;

/* The memory that a loader of such micro-batches takes. */
int64_t loader_bytes(const BatchFormat *format, int64_t seq_len);

/* `sources` has the rows of each of the phase's sources that has a weight. They belong to the
 * loader's thread until it stops, and the phase must last as long. */
Status loader_start(Rows *sources, const LoaderSettings *settings, Loader **loader);
void loader_stop(Loader *loader);

/* Copies the next micro-batch to `to`. */
Status loader_next(Loader *loader, int32_t *to, LoadedBatch *loaded);
