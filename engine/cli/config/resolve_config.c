#include "engine/cli/config/resolve_config.h"

#include "base/log.h"
#include "checkpoint/hf/export_packing.h"
#include "checkpoint/source_export.h"
#include "checkpoint/source_weights.h"
#include "engine/cli/config/adapter_options.h"
#include "engine/cli/config/auto_values.h"
#include "engine/cli/config/companion_options.h"
#include "engine/cli/config/compression_options.h"
#include "engine/cli/config/dropping_options.h"
#include "engine/cli/config/objective_options.h"
#include "engine/cli/config/saved_options.h"
#include "engine/cli/config/small_data.h"
#include "engine/plan/valid_meshes.h"
#include "engine/run/files/lineage.h"
#include "shard/cluster/agreement.h"

/* From options with every value decided. */
static RunConfig config_of(const Options *options, const ModelSource *model, const Cluster *cluster,
                           const Progress *progress) {
    const SavedCompression compressed = {model->config.compression,
                                         precision_dtype((Precision)options->precision)};
    return (RunConfig){
        .steps = options->steps,
        .trainer = trainer_settings(options, model, cluster),
        .memory_limits = memory_limits(options),
        .lr = schedule_settings(progress, options),
        .compress_from = options->compress_from,
        .evaluation = {.last_step = options->steps,
                       .every = options->eval_every,
                       .samples = options->eval_batches == AUTO
                                      ? AUTO
                                      : options->eval_batches * options->global_batch,
                       .keep_best = options->keep_best,
                       .compression = model->config.compression,
                       .first_compressed = options->compress_from,
                       .target_loss = options->target_loss,
                       .target_accuracy = options->target_accuracy},
        .save = {.every = max64(options->save_every, 0),
                 .keep = options->keep,
                 .keep_every = options->keep_every,
                 .every_seconds = 60 * options->save_every_minutes},
        .stop = {.after_steps = options->stop_after,
                 .max_runtime = options->max_runtime,
                 .max_skipped_steps = options->max_skipped_steps},
        .export = {.target = options->export_to,
                   .every = options->export_every,
                   .best = options->export_best,
                   .format = (ExportFormat)options->export_format,
                   .dtype = export_dtype(options->export_dtype, options->export_format, compressed),
                   .max_file_bytes = options->max_shard_size,
                   .compression = compressed.compression},
        .metrics = {.log_every = options->log_every,
                    .statistics = options->statistics,
                    .tensorboard = options->tensorboard,
                    .tensorboard_dir = options->tensorboard_dir,
                    .mllog = options->mllog},
        .settings = options_to_json(options),
        .shared_settings = shared_settings(options)};
}

static Status check_ramp(const char *name, int64_t from, bool ramps) {
    return from != AUTO && !ramps
               ? fail(ERROR_INPUT, "--%s-ramp-from needs --%s-ramp-steps", name, name)
               : OK;
}

/* Without a tokenizer to read, each token is taken to need a row. */
static Status planned_vocabulary(const ModelSource *model, const Options *options,
                                 RunVocabulary *vocabulary) {
    PreparingSettings preparing = preparing_settings(options);
    const Names *added = &preparing.added_tokens;
    if (added->count > 0)
        TRY(run_vocabulary_find(model, &(Names){0}, &preparing, vocabulary));
    int64_t rows = model->config.vocabulary + added->count;
    if (vocabulary->size == 0)
        *vocabulary =
            (RunVocabulary){.size = rows, .first_new = model->config.vocabulary, .rows = rows};
    return OK;
}

static Status check_groups(const Options *options, const ModelSource *model,
                           const TrainerConfig *trainer) {
    if (options->frozen_weights != AUTO && !trainer_freezes_any(trainer))
        return fail(ERROR_INPUT, "--frozen-weights has no effect, because nothing is frozen");
    if (options->export_format == EXPORT_ADAPTER && !model->config.lora.rank)
        return fail(ERROR_INPUT, "--export-format adapter needs --lora-rank or --adapter");
    if (options->export_format == EXPORT_ADAPTER && source_cuts_base(model))
        return fail(ERROR_INPUT,
                    "--export-format adapter cannot go with --keep-layers, because a "
                    "PEFT folder cannot say which layers it lies on; export the model");
    if (options->export_format == EXPORT_PACKED)
        TRY(error_context(
            export_check_packable(&model->config, &model->table, &model->config.compression),
            "--export-format packed cannot store this model"));
    const ParamGrouping *groups = &trainer->param_groups;
    if (param_groups_adam_elements(groups, &model->table))
        return OK;
    static const char *const adams[] = {"beta1", "beta2", "eps"};
    for (int i = 0; i < COUNT_OF(adams); i++)
        if (option_origin(options, adams[i]) == FROM_FLAG)
            log_warning("--%s has no effect, because --optimizer %s takes all that trains",
                        adams[i], param_groups_optimizer(groups)->name);
    if (options->statistics & STATISTICS_ADAM)
        return fail(ERROR_INPUT,
                    "--statistics adam has nothing to measure, because --optimizer %s takes all "
                    "that trains",
                    param_groups_optimizer(groups)->name);
    return OK;
}

/* `options` starts as what was given and inherited. `data` may be NULL. */
static Status decide_and_check(const Options *given, const Cluster *cluster, ModelSource *model,
                               RunData *data, Options *options, Progress *progress,
                               RunConfig *config) {
    RunVocabulary vocabulary = {0};
    if (data)
        vocabulary = data->vocabulary;
    else
        TRY(planned_vocabulary(model, options, &vocabulary));
    int64_t objective = data ? (int64_t)data->objective : AUTO;
    if (!data)
        TRY(objective_for_model(options->objective, &model->config, &objective));
    TRY(objective_options_resolve(objective, given, options));
    TRY(companion_options_resolve(given, options));
    TRY(adapter_options_resolve(&vocabulary, model, options));
    TRY(compression_options_resolve(given, true, model, options));
    TRY(small_data_choose_sizes(given, &model->config, data, options, &progress->context));
    int64_t rows = data ? blend_rows(&data->training) : UNKNOWN_ROWS;
    TRY(auto_values_decide(&(AutoBasis){given, &model->config, progress, rows}, options));
    TRY(compression_options_check_start(options, &model->config.compression));
    TRY(dropping_options_check(options, model));

    *config = config_of(options, model, cluster, progress);
    TrainerConfig *trainer = &config->trainer;
    trainer->document_mask =
        data ? data->training.document_mask : trainer->documents || options->document_mask == true;
    trainer->mean_length = data ? blend_mean_length(&data->training) : 0;
    trainer->evaluation_mask = data && evaluation_sets_mask_documents(&data->evaluation);

    TRY(lr_schedule_check(&config->lr));
    if (config->lr.decay != AUTO && !lr_schedule_decays(config->lr.kind))
        return fail(ERROR_INPUT, "--decay-%s has no effect on --schedule %s",
                    run_unit_name(config->lr.unit),
                    option_choice("schedule", options->schedule).text);
    TRY(profile_parse(options->profile, options->steps, &config->profile));
    GroupingRules rules = grouping_rules(options, &model->config, chosen_optimizer(options));
    return param_groups_make(&rules, &model->table, &trainer->param_groups);
}

/* `resumed` may be NULL. */
static Status add_companion(const Options *options, const ModelSource *model,
                            const Checkpoint *resumed, CompanionSource *companion,
                            TrainerConfig *trainer) {
    CompanionRequest request = companion_request(options);
    TRY(companion_source_open(&request, model, resumed, companion, trainer));
    if (request.name && options->export_to && !path_is_url(options->export_to))
        TRY(error_context(source_spare(&companion->source, options->export_to),
                          "--export would replace the %s", request.role));
    return check_groups(options, model, trainer);
}

/* It comes after the comparison with a checkpoint, whose message says more. */
static Status check_sizes(const Options *options, const RunConfig *config) {
    TRY(check_ramp("batch", options->batch_ramp_from, has_batch_ramp(options)));
    TRY(check_ramp("seq-len", options->seq_len_ramp_from, options->seq_len_ramp_steps > 0));
    return valid_meshes_check(&config->trainer);
}

static Status resume_progress(const Start *start, Progress *progress) {
    const Resume *resume = &start->resume;
    TRY(error_context(progress_from_json(resume->checkpoint.manifest, progress), "%s",
                      resume->checkpoint.folder.text));
    if (resume->reset & RESET_SCHEDULE)
        progress->schedule_origin = progress->step;
    if (resume->reset & RESET_OPTIMIZER) {
        progress->counts.updates = progress->counts.averaged = 0;
        progress->counts.loss_scale = (LossScale){0};
    }
    if (resume->reset & RESET_DATA)
        progress->context = 0;
    progress->origin = start->origin;
    return OK;
}

/* A command that repeats the last request restarts it, unless it now asks for another result. To
 * make the run longer is not that, but for a schedule that is to begin again here. */
static bool is_new_request(const Start *start, const Options *given, const Progress *progress,
                           const Changes *changes) {
    json_t *request = resume_request(&start->settings->resume), *names = saved_options_given(given);
    bool is_new =
        request && !start->resume.branching &&
        (changes->reshapes || lineage_gave_more(progress->lineage, names) ||
         (changes->lengthens && given->reset & RESET_SCHEDULE && !json_present(request, "resume")));
    json_decref(request);
    json_decref(names);
    return is_new;
}

static void note_fork(const Start *start, const Options *given, const Changes *changes,
                      Progress *progress) {
    json_t *request = resume_request(&start->settings->resume);
    if (start->resume.branching)
        json_array_append(progress->branches, request);
    else if (request)
        log_info("%s has been carried out, so the run carries on",
                 json_present(request, "resume") ? "this --resume" : "this --reset");
    if (start->resume.branching || changes->reshapes) {
        lineage_fork(progress->lineage, progress->step,
                     resume_request_in_full(&start->settings->resume, &start->resume),
                     saved_options_given(given));
        progress->skipped_in_a_row = 0;
    } else if (changes->lengthens) {
        lineage_lengthen(progress->lineage, progress->step);
    }
    json_decref(request);
}

static Status check_resumed(const Start *start, const Changes *changes, const RunConfig *config,
                            const Progress *progress) {
    const char *folder = start->resume.checkpoint.folder.text;
    if (changes->refused.text[0])
        return fail(ERROR_INPUT,
                    "%s is of a run with other settings: %s. Put them back, add --accept-changes, "
                    "or give another --out",
                    folder, changes->refused.text);
    if (config->steps < progress->step + (start->resume.reset != 0))
        return fail(ERROR_INPUT,
                    "--steps %lld counts from the run's start, and %s is already at step %lld",
                    (long long)config->steps, folder, (long long)progress->step);
    if (progress_phase(progress)->legacy && progress->step == 1 && config->steps == 1 &&
        lr_schedule_ends_at_zero(&config->lr))
        return fail(ERROR_INPUT,
                    "%s is of a run whose only step had a learning rate of 0, so no step updated "
                    "the weights; give another --out to train afresh",
                    folder);
    if (changes->applied.text[0])
        log_info("changed from step %lld on: %s", (long long)progress->step + 1,
                 changes->applied.text);
    return OK;
}

Status resolve_config(const Options *given, const Cluster *cluster, Start *start, RunConfig *config,
                      Progress *progress, bool *anew) {
    const Resume *resume = &start->resume;
    Options options = *given; /* it shares the texts, which stay as they are */
    if (resume->found) {
        TRY(resume_progress(start, progress));
        TRY(saved_options_inherit(resume, &options));
    } else {
        progress_begin(progress, launch_random_token(), start->model.kind != SOURCE_FRESH);
    }
    TRY(decide_and_check(given, cluster, &start->model, &start->data, &options, progress, config));
    TRY(add_companion(&options, &start->model, resume->found ? &resume->checkpoint : NULL,
                      &start->companion, &config->trainer));
    if (resume->found) {
        Changes changes = saved_options_compare(start, progress, &options);
        int64_t is_new = is_new_request(start, given, progress, &changes);
        TRY(agree_on_maximum(start->control, "the request", &is_new, 1));
        if ((*anew = is_new))
            return OK;
        TRY(check_resumed(start, &changes, config, progress));
        note_fork(start, given, &changes, progress);
    }
    TRY(check_sizes(&options, config));
    evaluation_match_record(&config->evaluation, &start->data.evaluation, &progress->record);
    progress->reading = start->data.record;
    progress_enter_phase(progress, blend_phase(&start->data.training, phase_settings(&options)),
                         resume->reset & RESET_DATA);
    return OK;
}

Status resolve_config_without_data(const Options *given, const Cluster *cluster, ModelSource *model,
                                   CompanionSource *companion, RunConfig *config) {
    Options options = *given;
    Progress fresh = {.from_weights = model->kind != SOURCE_FRESH};
    TRY(decide_and_check(given, cluster, model, NULL, &options, &fresh, config));
    TRY(add_companion(&options, model, NULL, companion, &config->trainer));
    return check_sizes(&options, config);
}
