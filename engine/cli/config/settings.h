/* The options as each module takes them. The results point into the options' texts. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/run/config.h"
#include "engine/run/job.h"
#include "engine/run/start.h"

JobSettings job_settings(const Options *options);
BlendSettings blend_settings(const Options *options);
ObjectiveDataSettings objective_data_settings(const Options *options);
/* After objective_options_resolve(). */
ObjectiveKind objective_kind(const Options *options);
EvaluationPaths evaluation_paths(const Options *options);
/* With today's date. */
ChatSettings chat_settings(const Options *options);
PreparingSettings preparing_settings(const Options *options);
Budget memory_limits(const Options *options);

const Optimizer *chosen_optimizer(const Options *options);
/* With no optimizer, every parameter is frozen. */
GroupingRules grouping_rules(const Options *options, const ModelConfig *model,
                             const Optimizer *optimizer);
/* From --dtype or --export-dtype, the format, and how the weights are compressed. */
DType export_dtype(int64_t given, int64_t format, SavedCompression weights);

ModelRequest model_request(const Options *options);
/* Free it with start_settings_free(). */
StartSettings start_settings(const Options *options);
void start_settings_free(StartSettings *settings);

/* Those below take options whose batch and sequence length are decided. */

RowShape row_shape(const Options *options);
/* The sizes and the order of the samples, without any source. */
/* Of a length that has a flag for each unit: the one that is not `none`, or else IN_STEPS. */
RunUnit unit_in_use(const int64_t lengths[RUN_UNITS], int64_t none);
bool has_batch_ramp(const Options *options);
Phase phase_settings(const Options *options);

/* The ranks that will run a job. */
typedef struct {
    const Backend *backend;
    DeviceSettings device;
    int ranks;
} Cluster;

Cluster cluster_of(const Job *job);
/* With no parameter groups yet, and no documents kept apart. */
Strategy strategy_settings(const Options *options);
TrainerConfig trainer_settings(const Options *options, const ModelSource *model,
                               const Cluster *cluster);
/* What every rank must have been given alike; hosts may differ in the rest. */
json_t *shared_settings(const Options *options);
