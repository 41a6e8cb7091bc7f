/* A run's configuration, resolved from the flags, the checkpoint, the model and the data. Nothing
 * changes it afterwards. Its strategy alone may still say AUTO, which the plan decides in a copy.
 */
#pragma once

#include "engine/plan/plan.h"
#include "engine/run/evaluator.h"
#include "engine/run/exports/exporter.h"
#include "engine/telemetry/profile.h"
#include "engine/train/lr_schedule.h"

/* A model learns little in fewer steps. */
enum { USEFUL_STEPS = 20 };

/* 0 is never, or no limit, for each. */
typedef struct {
    int64_t every, keep, keep_every;
    double every_seconds;
} SaveSettings;

typedef struct {
    int64_t after_steps; /* of this launch; 0 for no limit, as for the next */
    double max_runtime;  /* or AUTO, which is none too */
    int64_t max_skipped_steps;
} StopSettings;

typedef struct {
    int64_t steps; /* the last; AUTO only in a plan, which has no data to count them by */
    TrainerConfig trainer;
    Budget memory_limits;
    LrSchedule lr;
    int64_t compress_from; /* the steps before the model's compression begins */
    EvaluationSettings evaluation;
    SaveSettings save;
    StopSettings stop;
    ExportSettings export;
    MetricsSettings metrics;
    ProfileRange profile;
    json_t *settings;        /* by the flags' names, as checkpoints and config.yaml save them */
    json_t *shared_settings; /* those that every rank must have alike */
} RunConfig;

/* Takes one that is zeroed too. */
void run_config_free(RunConfig *config);

/* Its settings, with the strategy that a plan has decided. */
json_t *run_config_planned_settings(const RunConfig *config, const Strategy *strategy);

/* Of too few steps, a rate of 0, and a step that holds over an epoch of `rows`. */
void run_config_warn_of_sizes(const RunConfig *config, int64_t rows);
