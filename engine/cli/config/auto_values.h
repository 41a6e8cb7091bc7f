/* What `auto` stands for in a run's length, its schedule and its saving. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/run/resume/progress.h"
#include "engine/train/lr_schedule.h"

enum { DEFAULT_GLOBAL_BATCH = 32, UNKNOWN_ROWS = -1 };

/* Refuses two flags that give the same value in different ways. */
Status auto_values_check(const Options *given);

/* --seq-len auto. */
int64_t default_seq_len(const ModelConfig *config);
/* The passes over the data that make the run's length; 0 if the length is given in another way. */
double length_in_epochs(const Options *given, const Options *options);

typedef struct {
    const Options *given;
    const ModelConfig *model;
    const Progress *progress;
    int64_t rows; /* of the training data; with UNKNOWN_ROWS, the steps may stay AUTO */
} AutoBasis;

/* Decides them in `options`, whose batch and sequence length are decided. Of flags that differ only
 * in their unit, it leaves one set. */
Status auto_values_decide(const AutoBasis *basis, Options *options);
/* From options with every value decided. */
LrSchedule schedule_settings(const Progress *progress, const Options *options);
