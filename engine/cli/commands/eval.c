/* A model's loss on a data set, on a trainer that is laid out for forward passes alone. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/source_weights.h"
#include "engine/cli/commands/commands.h"
#include "engine/cli/config/auto_values.h"
#include "engine/cli/config/companion_options.h"
#include "engine/cli/config/compression_options.h"
#include "engine/cli/config/objective_options.h"
#include "engine/cli/config/saved_options.h"
#include "engine/cli/config/settings.h"
#include "engine/cli/inspect/report.h"
#include "engine/plan/valid_meshes.h"
#include "engine/run/data/scratch_data.h"
#include "engine/run/data/tokenizer_check.h"

typedef struct {
    Job job;
    ModelSource source;
    ScratchData data;
    Blend blend;
    SavedTokenizer tokenizer;
    ParamGrouping groups;
    CompanionSource reference;
    const Checkpoint *recorded; /* the one whose run's reference that is, or NULL */
    Names recorded_changes;     /* that run's --model-set */
    Trainer trainer;
    Score score;
} Evaluation;

/* Decides the sizes of `options`: the samples make one global batch. */
static Status open_inputs(Options *options, Evaluation *evaluation) {
    ModelSource *source = &evaluation->source;
    ModelRequest model = model_request(options);
    TRY(model_request_open(&model, model.name, model.adapter, NULL, source));
    source->seed = (uint64_t)options->seed;
    TRY(compression_options_resolve(options, false, source, options));
    /* --split cuts what train would read. Without it, a folder gives its held-out split. */
    Reading reading = {.split = options->split || options->part == PART_TRAIN ? SPLIT_TRAIN
                                                                              : SPLIT_VALIDATION};
    BlendSettings settings = blend_settings(options);
    PreparingSettings preparing = preparing_settings(options);
    ScratchRequest request = {&preparing, blend_hints(&settings, source->config.vocabulary),
                              reading, evaluation->job.control, source};
    ObjectiveDataSettings wanted = objective_data_settings(options);
    ObjectiveData objective = {&wanted, &preparing,  source, source->config.vocabulary,
                               reading, .kind = AUTO};
    TRY(objective_for_model(options->objective, &source->config, &objective.kind));
    TRY(scratch_data_open(&request, &options->data, &evaluation->data));
    TRY(objective_data_open(&objective, &settings, &evaluation->data.paths, &evaluation->blend));
    if (objective.kind == OBJECTIVE_PREFERENCE)
        TRY(saved_options_inherit_preferences(source_checkpoint(source), options));
    TRY(objective_options_resolve(objective.kind, options, options));
    TRY(scratch_data_finish(&evaluation->data, &options->data, evaluation->blend.datasets));
    if (options->seq_len == AUTO)
        options->seq_len = default_seq_len(&source->config);
    Part usual = options->split ? PART_VALIDATION : PART_TRAIN;
    TRY(blend_cut(&evaluation->blend, row_shape(options),
                  options->part == AUTO ? usual : (Part)options->part));
    options->global_batch = blend_rows(&evaluation->blend);
    if (evaluation->job.self->rank > 0)
        return OK;
    TRY(source_tokenizer(source, &evaluation->tokenizer));
    return tokenizer_check(&evaluation->blend, &evaluation->tokenizer);
}

static TrainerConfig config_of(const Options *options, const Evaluation *evaluation) {
    Cluster cluster = cluster_of(&evaluation->job);
    TrainerConfig config = trainer_settings(options, &evaluation->source, &cluster);
    config.forward_only = config.evaluates = true;
    config.document_mask = evaluation->blend.document_mask;
    config.mean_length = blend_mean_length(&evaluation->blend);
    config.param_groups = evaluation->groups;
    config.strategy.frozen = FROZEN_SHARDED;
    config.strategy.recompute = RECOMPUTE_NONE;
    config.strategy.save_mode = SAVE_OFF;
    return config;
}

#define RECORDED_CONTEXT "the run's own reference, which --reference may replace"

/* Without --reference it is the model under --adapter, or the one that the model's run had. */
static Status open_reference(const Options *options, Evaluation *evaluation,
                             TrainerConfig *config) {
    const ModelSource *source = &evaluation->source;
    CompanionRequest request = companion_request(options);
    if (!request.role)
        return OK;
    if (!request.name && options->adapter)
        request.start.adapter = NULL;
    else if (!request.name &&
             companion_request_as_recorded(source_checkpoint(source), &evaluation->recorded_changes,
                                           &request))
        evaluation->recorded = source_checkpoint(source);
    else if (!request.name)
        return fail(ERROR_INPUT,
                    "pairs of preferences are scored against a reference; give --reference, "
                    "usually the model that %s was tuned from",
                    options->model);
    Status status = companion_source_open(&request, source, evaluation->recorded,
                                          &evaluation->reference, config);
    return evaluation->recorded ? error_context(status, RECORDED_CONTEXT) : status;
}

static Status open_reference_weights(Evaluation *evaluation, const TrainerConfig *config) {
    Status status = companion_source_open_weights(
        &evaluation->reference, config, evaluation->recorded, job_readers(&evaluation->job));
    return evaluation->recorded ? error_context(status, RECORDED_CONTEXT) : status;
}

static Status load_model(const Options *options, Evaluation *evaluation) {
    Job *job = &evaluation->job;
    ModelSource *source = &evaluation->source;
    Trainer *trainer = &evaluation->trainer;
    GroupingRules rules = grouping_rules(options, &source->config, NULL);
    TRY(param_groups_make(&rules, &source->table, &evaluation->groups));
    TrainerConfig config = config_of(options, evaluation), planned;
    TRY(open_reference(options, evaluation, &config));
    TRY(valid_meshes_check(&config));
    TRY(job_check_ranks_agree(job, shared_settings(options), &source->config,
                              blend_fingerprint(&evaluation->blend)));
    TRY(source_open_weights(source, job_readers(job)));
    TRY(open_reference_weights(evaluation, &config));
    TRY(job_open_device(job));
    TRY(job_plan(job, &config, memory_limits(options), NULL, &planned));

    trainer_lay_out(trainer, &planned, job->self->rank, job->device);
    TRY(trainer_prepare(trainer, job->control, 0));
    control_mark(job->control, 0, "loading");
    TRY(sharded_model_load(&trainer->model, FILL_WEIGHTS, source_read, source));
    TRY(sharded_model_ready_weights(&trainer->model, COMPRESS_NOW));
    return companion_source_load(&evaluation->reference, &trainer->companion, job->control);
}

static void describe(const Options *options, Evaluation *evaluation) {
    if (evaluation->source.kind == SOURCE_FRESH)
        log_warning("%s gives fresh weights, which have learnt nothing", options->model);
    else
        log_info("weights: loaded from %s", evaluation->source.where.text);
    job_log_precision(&evaluation->trainer.model);
    job_log_device(&evaluation->job);
    blend_log(&evaluation->blend);
}

static void print_result(const Options *options, const Score *score) {
    if (!options->json) {
        printf("%s  over %lld %s\n", score_text(score, 6).text, (long long)score->tokens,
               score_unit(score));
        return;
    }
    json_t *result = json_object();
    Values values = score_values(score, 1);
    for (const Value *value = values.items; value < values.items + values.count; value++)
        json_object_set_new(result, value->name,
                            value->type == VALUE_WHOLE ? json_integer((json_int_t)value->number)
                            : isfinite(value->number)  ? json_real(value->number)
                                                       : json_null());
    free(values.items);
    report_print_json(result);
}

static Status evaluate(const Options *given, Evaluation *evaluation) {
    Options options = *given; /* it shares the texts */
    JobSettings job = job_settings(given);
    job.command = "eval";
    TRY(job_start(&job, &evaluation->job));
    TRY(open_inputs(&options, evaluation));
    TRY(load_model(&options, evaluation));
    describe(&options, evaluation);
    TRY(scoring_run(&evaluation->trainer, &evaluation->blend, options.global_batch,
                    evaluation->job.control, 0, &evaluation->score, &(bool){false}));
    if (!isfinite(evaluation->score.loss))
        return fail(
            ERROR_DEVICE, "the loss is not finite; the weights of %s may not be%s", options.model,
            options.precision == PRECISION_FP16 ? ", or its activations may need --precision bf16"
                                                : "");
    return mesh_unregister(&evaluation->trainer.mesh, evaluation->job.device);
}

Status command_eval(const Options *options, int *exit_status) {
    (void)exit_status;
    double start = clock_now();
    Evaluation *evaluation = NEW(Evaluation, 1);
    Failure outcome = {0};
    failure_keep(&outcome, job_conclude(&evaluation->job, evaluate(options, evaluation)));
    if (outcome.status == OK && evaluation->job.self->rank == 0) {
        log_info("evaluated in %s", figure_seconds(clock_now() - start).text);
        print_result(options, &evaluation->score);
    }
    trainer_free(&evaluation->trainer);
    companion_source_close(&evaluation->reference);
    names_free(&evaluation->recorded_changes);
    param_groups_free(&evaluation->groups);
    job_close(&evaluation->job);
    saved_tokenizer_free(&evaluation->tokenizer);
    blend_close(&evaluation->blend);
    scratch_data_close(&evaluation->data);
    source_close(&evaluation->source);
    free(evaluation);
    return failure_raise(&outcome);
}
