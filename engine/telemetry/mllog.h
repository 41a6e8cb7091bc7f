/* --mllog: a launch's events, as MLPerf's log parser reads them. Without that flag the functions do
 * nothing. */
#pragma once

#include "engine/telemetry/journal.h"
#include "engine/telemetry/report.h"

typedef struct {
    bool on, in_block, is_bert;
    Journal journal; /* closed for standard output */
    int64_t step, samples;
    double step_ended, evaluation_ended; /* of the last step evaluated, on the wall clock */
} Mllog;

typedef struct {
    double launched;       /* on the wall clock */
    int64_t step, samples; /* already trained */
    int64_t micro_batches;
    /* The run is one of MLPerf's BERT benchmark in the open division: an encoder with a validation
     * set. It then logs what that benchmark's rules ask for. */
    bool is_bert;
    int64_t train_samples, eval_samples; /* in an epoch, and in the first set's evaluation */
} MllogStart;

Status mllog_open(Mllog *mllog, const RunFacts *facts, const MllogStart *start);
/* Training has paused for an evaluation, whose scores come with the next report. */
void mllog_begin_evaluation(Mllog *mllog);
/* `interval` is the steps that the log has just averaged, or NULL. */
void mllog_add(Mllog *mllog, const StepReport *report, const Tally *interval);
void mllog_finish(Mllog *mllog, bool success);
/* A launch that was not finished counts as aborted. */
void mllog_close(Mllog *mllog);
