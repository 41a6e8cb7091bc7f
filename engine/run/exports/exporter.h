/* --export and --export-every. Rank 0 exports from committed checkpoints, never from the live
 * state, so no rank waits for it and a failure costs the run nothing. Exports on the way are made
 * on a thread, in order; the last is made once the ranks have parted. A checkpoint stays
 * pinned until its export is made, so after a signal, a kill or a failure the next launch can make
 * it. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/dtype.h"
#include "base/file.h"
#include "base/path.h"
#include "checkpoint/hf/export_request.h"

typedef struct {
    const char *target; /* NULL for no export */
    int64_t every;      /* steps; 0 for only at the end */
    bool best;          /* the last export is of the best step */
    ExportFormat format;
    DType dtype;
    int64_t max_file_bytes;
    Compression compression; /* the run's, which the last export must have */
} ExportSettings;

typedef struct {
    int64_t step;
    File pin; /* keeps retention away from the checkpoint */
    bool done;
} QueuedExport;

/* Zeroed, it does nothing. */
typedef struct {
    const ExportSettings *settings;
    Path checkpoints, base;
    pthread_t thread;
    bool running;
    atomic_bool cancelled, insists; /* the second, in spite of a signal */
    pthread_mutex_t mutex;          /* guards the next four */
    pthread_cond_t changed;
    QueuedExport *queue;
    int queued;
    bool closing;
} Exporter;

/* On rank 0. Queues the exports on the way that an earlier launch left undone, and must come before
 * any retention. `base` is where the base model now is, if checkpoints name one; or NULL. */
Status exporter_start(Exporter *exporter, const ExportSettings *settings, const char *checkpoints,
                      const char *base);
/* A SaveRequest's `committed` for an Exporter, on any thread. */
void exporter_offer(void *context, int64_t step);
/* Waits for the queue and, if the run has `finished`, exports `step`, which is 0 if there is none
 * to export. A signal abandons both and sets `exit_status`. */
Status exporter_finish(Exporter *exporter, int64_t step, bool finished, int *exit_status);
/* Abandons what is left. No save may be in flight. */
void exporter_close(Exporter *exporter);
