/* --export and --export-every. Rank 0 exports from committed checkpoints, never from the live
 * state, so no rank waits for it and a failure costs the run nothing. Exports on the way are made
 * on a thread, in order; the last is made once the ranks have parted. */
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
} ExportSettings;

typedef struct {
    int64_t step;
    File pin; /* keeps retention away from the checkpoint */
} QueuedExport;

/* Zeroed, it does nothing. */
typedef struct {
    const ExportSettings *settings;
    Path checkpoints, base;
    pthread_t thread;
    bool running;
    atomic_bool cancelled;
    pthread_mutex_t mutex; /* guards the next four */
    pthread_cond_t changed;
    QueuedExport *queue;
    int queued;
    bool closing;
    Failure failure; /* the first; the thread's own while it runs */
} Exporter;

/* Refuses a target, unless it is NULL, that would fail only at the end of the run. `checkpoint_dir`
 * may be NULL too. */
Status exporter_check_place(const char *target, const char *run, const char *checkpoint_dir);
/* On rank 0. Queues the exports on the way that an earlier launch left undone. `base` is where
 * the base model now is, if checkpoints name one; or NULL. */
Status exporter_start(Exporter *exporter, const ExportSettings *settings, const char *checkpoints,
                      const char *base);
/* A SaveRequest's `committed` for an Exporter, on any thread. */
void exporter_offer(void *context, int64_t step);
/* Waits for the queue and, if the run has `finished`, exports `step`, which is 0 if there is none
 * to export. A signal abandons both and sets `exit_status`. */
Status exporter_finish(Exporter *exporter, int64_t step, bool finished, int *exit_status);
/* Abandons what is left. No save may be in flight. */
void exporter_close(Exporter *exporter);
