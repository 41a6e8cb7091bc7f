/* Sends each step's report to metrics.jsonl, TensorBoard, MLPerf's log and the screen. Only rank 0
 * has one. Once it is open, nothing that fails here is more than a warning. */
#pragma once

#include "data/sampling/sampler.h"
#include "engine/telemetry/display.h"
#include "engine/telemetry/mllog.h"

typedef struct {
    RunFacts facts;
    Journal lines, events[RUN_UNITS]; /* TensorBoard's, by their axis */
    Mllog mllog;
    Display display;
    LastScore *initial; /* [initial_count], under the keys that they have on step 1's line */
    int initial_count;
} Metrics;

typedef struct {
    const char *folder;
    /* What the folder's files hold past this point, in each unit, is set aside; -1 for all of it.
     */
    int64_t kept[RUN_UNITS];
    Path aside; /* for those lines */
    MllogStart launch;
} MetricsStart;

/* Sets the later lines aside, which is all that a launch with no step to take needs. */
Status metrics_open(Metrics *metrics, const RunFacts *facts, const MetricsStart *start);
/* Starts this launch's other records. */
void metrics_begin(Metrics *metrics, const MetricsStart *start);
/* The scores before step 1. They are step 0 in the log and in TensorBoard, and their losses join
 * step 1's line, as initial_KEY_loss. MLPerf's log, which is about reaching a target, has none. */
void metrics_add_initial(Metrics *metrics, const Score *scores, int count);
void metrics_add(Metrics *metrics, const StepReport *report);
/* The scores of a step that an earlier launch took. The report has only them and its place. */
void metrics_add_late(Metrics *metrics, const StepReport *report);
/* Tries again to write any lines that the disk refused. */
void metrics_flush(Metrics *metrics);
/* Prints the summary. `success` is whether the run reached its target or, with none, its end.
 * `initial_loss` is the first validation set's, from whichever launch; NaN if it is not known. */
void metrics_finish(Metrics *metrics, bool success, double initial_loss);
void metrics_close(Metrics *metrics);
