/* The point of no return: a run that has passed every check takes its folder over. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "bucket/request.h"
#include "engine/plan/time/hardware.h"
#include "engine/run/exports/export_rollback.h"
#include "engine/run/files/rehearsal.h"
#include "engine/run/resume/recorded_layout.h"
#include "engine/run/run.h"
#include "engine/telemetry/lines.h"
#include "engine/train/pipeline_config.h"
#include "models/size.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

static void describe_pipeline(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    Path turns = {""};
    if (strategy->chunks > 1)
        turns = path_format("; %lld on each rank, dealt in turn", (long long)strategy->chunks);
    const char *gathers = !trainer_shards(config) ? ""
                          : strategy->reshard_after_forward
                              ? "; weights gathered for each micro-batch"
                              : "; weights gathered once a step";
    log_info("stages: %s%s%s", trainer_stages_text(config).text, turns.text, gathers);
}

static void describe_strategy(const Run *run) {
    const Trainer *trainer = &run->trainer;
    const Strategy *strategy = &trainer->config.strategy;
    int ranks = trainer->config.ranks;
    long long micro_batches = trainer_micro_batches(trainer, trainer->config.global_batch);
    json_t *layout = recorded_layout_of(&trainer->config);
    log_info("layout: %d rank%s as %s; %lld micro-batch%s of %lld; recompute %s; offload %s", ranks,
             ranks == 1 ? "" : "s", recorded_layout_axes(layout).text, micro_batches,
             micro_batches == 1 ? "" : "es", (long long)strategy->micro_batch,
             recompute_name((Recompute)strategy->recompute), strategy_offload_name(strategy));
    json_decref(layout);
    if (strategy->pipeline > 1)
        describe_pipeline(&trainer->config);
    if (strategy->expert > 1)
        log_info("experts: %lld of a layer's on each of %lld ranks",
                 (long long)(trainer_experts(&trainer->config) / strategy->expert),
                 (long long)strategy->expert);
    log_info("memory: %s on the device and %s on the host, %s",
             figure_bytes(run->fullest.device).text, figure_bytes(run->fullest.host).text,
             strategy->pipeline > 1 ? "on the fullest rank" : "a rank");
    if (run->config->trainer.strategy.save_mode == AUTO && strategy->save_mode == SAVE_SYNC)
        log_info("save mode: sync, because a snapshot does not fit in host memory");
}

/* A model cannot learn to end its turn with a token that it has never seen, if that token's rows
 * are frozen. */
static void warn_of_frozen_rows(const Run *run) {
    const TrainerConfig *config = &run->trainer.config;
    const RunVocabulary *vocabulary = &run->start->data.vocabulary;
    const ParamGrouping *groups = &config->param_groups;
    bool embedding_trains = param_groups_train(groups, EMBEDDING_TENSOR);
    if (config->model->lora.token_ranges ||
        (embedding_trains && param_groups_train(groups, config->table->head)))
        return;
    if (config->model->grown_from || vocabulary->first_new < vocabulary->size)
        log_warning("the %s is frozen, so the new tokens' rows do not train there",
                    embedding_trains ? "head" : "embedding");
    else if (config->model->lora.rank &&
             run->start->settings->data.preparing.rows.chat.template_name)
        log_warning("LoRA leaves the tokens' rows frozen, so a base model that has never seen the "
                    "template's special tokens will not learn to stop; --add-token TOKEN makes a "
                    "token's rows train");
}

static void describe_tuning(const Run *run) {
    const TrainerConfig *config = &run->trainer.config;
    const ModelSource *source = &run->start->model;
    const ModelConfig *model = config->model;
    const ParamGrouping *groups = &config->param_groups;
    if (model->grown_from)
        log_info("vocabulary: grown from %lld to %lld tokens", (long long)model->grown_from,
                 (long long)model->vocabulary);
    if (!param_groups_freeze_any(groups))
        return;
    log_info("trains: %s", param_groups_summary(groups, model, config->table).text);
    if (trainer_shards(config))
        log_info("frozen weights: %s", frozen_weights_name((FrozenWeights)config->strategy.frozen));
    if (!run->start->resume.found)
        warn_of_frozen_rows(run);
    const char *base = source_base_folder(source);
    if (param_groups_need_base(groups) && base && is_checkpoint(base))
        log_warning("this run's checkpoints need %s, which its own run deletes if it trains on; an "
                    "export of it is a safer base",
                    base);
}

static void describe(const Run *run) {
    const TrainerConfig *config = &run->trainer.config;
    const ModelConfig *model = config->model;
    const RunData *data = &run->start->data;
    int64_t steps = run->config->steps;
    log_info("model: %s, %lld layers of width %lld, vocabulary %lld, in %s",
             model_size_text(model, config->table).text, (long long)model->layers,
             (long long)model->hidden, (long long)model->vocabulary,
             config->fp8 ? "fp8" : dtype_name(config->dtype));
    job_log_precision(&run->trainer.model);
    describe_tuning(run);
    blend_log(&data->training);
    evaluation_sets_log(&data->evaluation);
    const Phase *phase = progress_phase(run->progress);
    int64_t tokens = config->documents
                         ? phase_samples(phase, steps + 1) * trainer_sample_tokens(config)
                         : phase_tokens(phase, steps + 1);
    log_info("length: %lld steps of %lld samples, %s%s tokens", (long long)steps,
             (long long)config->global_batch, config->documents ? "about " : "",
             figure_count((double)tokens).text);
    if (run->progress->step < config->dropping.steps)
        log_info("token dropping: %lld of the layers see %lld of %lld tokens at step 1, and all "
                 "from step %lld",
                 (long long)model->layers - 2, (long long)config->dropping.from,
                 (long long)config->seq_len, (long long)config->dropping.steps + 1);
    job_log_device(run->job);
    describe_strategy(run);
    if (config->seq_len > model->max_positions)
        log_warning("--seq-len %lld is beyond the model's max_position_embeddings, %lld",
                    (long long)config->seq_len, (long long)model->max_positions);
    if (run_is_finished(run))
        return;
    run_config_warn_of_sizes(run->config, blend_rows(&data->training));
    job_warn_of_idle_ranks(run->job, &run->config->trainer, run->config->memory_limits,
                           &run->trainer.config);
}

/* One more than is kept exists while it is being written. */
static void check_disk(const Run *run, int present) {
    const TrainerConfig *config = &run->trainer.config;
    const char *folder = run->start->folder.checkpoints.text;
    int64_t one = plan_checkpoint_bytes(config), free_bytes = path_free_bytes(folder);
    int64_t more = max64(1, run->config->save.keep + 1 - present);
    if (config->strategy.save_mode != SAVE_OFF && free_bytes >= 0 && free_bytes / more < one)
        log_warning("the disk of %s has %s free, too little for %lld more checkpoints of up to %s; "
                    "free some, lower --keep, or use --checkpoint-dir",
                    folder, figure_bytes(free_bytes).text, (long long)more, figure_bytes(one).text);
}

/* Whether the state in memory was read from this folder's own checkpoint. */
static bool is_saved_here(const Run *run) {
    Path own = catalog_path(run->start->folder.checkpoints.text, run->progress->step);
    const char *loaded = run->start->resume.checkpoint.folder.text;
    return run->start->resume.found &&
           (strcmp(own.text, loaded) == 0 || path_is_same(own.text, loaded));
}

/* The last step that this folder's history shares with the state in memory; -1 for none. */
static int64_t shared_history(const Run *run) {
    const Progress *progress = run->progress;
    return is_saved_here(run) ? progress->step
                              : run_folder_shared_step(&run->start->folder, progress->run_id,
                                                       progress->lineage, progress->step);
}

static RunFacts facts_of(Run *run) {
    const TrainerConfig *config = &run->trainer.config;
    Device *device = run->job->device;
    DeviceInfo info;
    device->backend->describe(device, &info);
    return (RunFacts){
        .wanted = run->config->metrics,
        .settings = run->settings,
        .optimizer = param_groups_optimizer(&config->param_groups)->name,
        .steps = run->config->steps,
        .ranks = run->job->self->size,
        .pipelined = config->strategy.pipeline > 1,
        .parameters = param_groups_trained_elements(&config->param_groups, config->table),
        .adam_parameters = param_groups_adam_elements(&config->param_groups, config->table),
        .device_bytes = run->fullest.device,
        .peak_flops = dtype_is_16_bit(config->dtype) ? hardware_peak_flops(info.name) : 0,
        .planned = run->planned_rate};
}

/* Of examples they are known only for the present step, and an earlier one takes its share. */
static int64_t tokens_until(const Progress *progress, int64_t step) {
    int64_t counted = progress_taken(progress, progress->step, IN_TOKENS);
    return (int64_t)((__int128)progress_taken(progress, step, IN_TOKENS) *
                     progress_true_tokens(progress, progress->step) / max64(counted, 1));
}

static MetricsStart metrics_start_of(const Run *run, int64_t shared) {
    const Phase *phase = progress_phase(run->progress);
    const RunData *data = &run->start->data;
    bool validates = evaluation_sets_have_validation(&data->evaluation);
    int64_t step = run->progress->step;
    return (MetricsStart){
        .folder = run->start->folder.path.text,
        .kept = {shared, shared < 0 ? -1 : progress_taken(run->progress, shared, IN_SAMPLES),
                 shared < 0 ? -1 : tokens_until(run->progress, shared)},
        .aside = run_folder_aside(&run->start->folder, METRICS_FILE),
        .launch = {.launched = clock_wall() - (clock_now() - run->launched),
                   .step = step,
                   .samples = phase_samples(phase, step + 1),
                   .micro_batches = trainer_micro_batches(&run->trainer, phase->global_batch),
                   .is_bert = validates && model_is_encoder(run->trainer.config.model),
                   .train_samples = blend_rows(&data->training),
                   .eval_samples = validates ? evaluation_samples(data->evaluation.items,
                                                                  &run->config->evaluation)
                                             : 0}};
}

/* Later steps have to beat the best one that can be had. The present step is about to be saved. */
static void settle_best(Run *run) {
    ScoreRecord *record = &run->progress->record;
    const KeptCheckpoint *kept = retention_best(&run->retention, record->fingerprint);
    bool is_present = record->best_step > 0 && record->best_step == run->progress->step;
    if (is_present && (!kept || record->best_loss < kept->loss))
        return;
    if (record->best_step > 0 && !kept)
        log_warning("the best step so far, %lld, has no checkpoint here; --keep-best starts again",
                    (long long)record->best_step);
    record->best_step = kept ? kept->step : 0;
    record->best_loss = kept ? kept->loss : 0;
}

/* What depends on the hosts stays as it was given, so that the file serves on others. */
static Status write_config(const Run *run) {
    static const char *const as_given[] = {
        "shard",           "tensor-parallel", "context-parallel",      "pipeline-parallel",
        "pipeline-chunks", "expert-parallel", "reshard-after-forward", "save-mode"};
    json_t *settings = json_copy(run->settings);
    for (int i = 0; i < COUNT_OF(as_given); i++)
        json_object_set(settings, as_given[i], json_object_get(run->config->settings, as_given[i]));
    Status status = run_folder_write_config(&run->start->folder, settings);
    json_decref(settings);
    return status;
}

/* Whatever is not of the history of the state in memory is set aside. */
static Status align_checkpoints(Run *run, int64_t shared) {
    const RunConfig *config = run->config;
    const char *checkpoints = run->start->folder.checkpoints.text;
    if (path_exists(checkpoints)) {
        TRY(catalog_tidy(checkpoints));
        TRY(export_rollback(checkpoints, shared, config->export.target, &run->start->model));
        /* A copy is resumed for a reason, so it also takes the place of its original. */
        TRY(catalog_set_aside(
            checkpoints, is_saved_here(run) ? shared : min64(shared, run->progress->step - 1)));
    }
    TRY(retention_open(
        &run->retention, checkpoints,
        (RetentionRules){config->save.keep, config->save.keep_every, config->evaluation.keep_best},
        run->progress->run_id));
    if (config->evaluation.keep_best)
        settle_best(run);
    run_link_best(run);
    return OK;
}

static Status take_over(Run *run) {
    const RunFolder *folder = &run->start->folder;
    TRY(mirror_open(&run->mirror, folder));
    int64_t shared = shared_history(run);
    bool is_idle = run_is_finished(run) && is_saved_here(run);
    if (!is_idle)
        TRY(run_keep_carried(run));
    TRY(align_checkpoints(run, shared));
    RunFacts facts = facts_of(run);
    MetricsStart start = metrics_start_of(run, shared);
    TRY(metrics_open(&run->metrics, &facts, &start));
    if (is_idle)
        return OK;
    TRY(run_folder_set_lineage(folder, run->progress->run_id, run->progress->lineage));
    TRY(mirror_begin(&run->mirror, &run->metrics.lines.file, start.aside.text));
    metrics_begin(&run->metrics, &start);
    check_disk(run, run->retention.count);
    TRY(write_config(run));
    run_folder_set_status(folder, "running", run->progress->step, run->config->steps, NULL);
    return OK;
}

static bool has_failed(void *device) {
    return device_failed(device);
}

static void record_failure(void *context, const char *cause) {
    Run *run = context;
    run_folder_set_status(&run->start->folder, "failed", run->reported, run->config->steps, cause);
}

/* The stages of a pipeline differ, and rank 0's need not be the largest. */
static Status find_fullest(Run *run) {
    const MemoryUse *use = &run->trainer.arena.use;
    int64_t most[] = {memory_use_total(use, MEMORY_DEVICE), memory_use_total(use, MEMORY_HOST)};
    TRY(agree_on_maximum(run->job->control, "the reserved memory", most, COUNT_OF(most)));
    run->fullest.device = most[0];
    run->fullest.host = most[1];
    return OK;
}

Status run_begin(Run *run) {
    Trainer *trainer = &run->trainer;
    TRY(find_fullest(run));
    describe(run);
    run->reported = run->progress->step;
    Control *control = run->job->control;
    bool first = run->job->self->rank == 0;
    request_stop_when(has_failed, run->job->device);
    /* A fresh run has nothing to lose yet. */
    trainer->saver.saved_step = !run->start->resume.found     ? 0
                                : first && is_saved_here(run) ? run->progress->step
                                                              : -1;
    TRY(agree_broadcast(control, "the saved step", &trainer->saver.saved_step, sizeof(int64_t)));
    if (first)
        TRY(run_folder_claim(&run->start->folder));
    if (run_saves(run) &&
        !(run_is_finished(run) && trainer->saver.saved_step == run->progress->step))
        TRY(rehearse_save(control, run->start->folder.checkpoints.text));
    signals_enter(STAGE_TRAINING);
    if (first)
        TRY(take_over(run));
    TRY(agree_broadcast(control, "the best step", &run->progress->record, sizeof(ScoreRecord)));
    control_on_failure(run->job->control, record_failure, run);

    source_close_weights(&run->start->model);
    checkpoint_close(&run->start->resume.checkpoint);
    LoaderSettings settings = trainer_loader_settings(trainer, progress_phase(run->progress),
                                                      run->progress->step + 1, run->config->steps);
    return loader_start(run->start->data.training.rows, &settings, &run->loader);
}
