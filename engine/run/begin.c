/* The point of no return: a run that has passed every check takes its folder over. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "engine/run/run.h"
#include "shard/cluster/agreement.h"

static void describe(Run *run) {
    const Options *options = &run->options;
    const ModelConfig *config = &run->source.config;
    const Trainer *trainer = &run->trainer;
    const MeshPoint *mesh = &trainer->mesh.size;
    log_info("model: %s parameters, %lld layers of width %lld, vocabulary %lld, in %s",
             figure_count((double)tensor_table_parameters(&run->source.table)).text,
             (long long)config->layers, (long long)config->hidden, (long long)config->vocabulary,
             dtype_name((DType)options->precision));
    inputs_log(&run->inputs);
    evaluator_log(&run->evaluator);
    log_info("length: %lld steps of %lld samples, %s tokens", (long long)options->steps,
             (long long)options->global_batch,
             figure_count((double)phase_tokens(progress_phase(&run->progress), options->steps + 1))
                 .text);
    job_log_device(&run->job);
    log_info("layout: %d rank%s as %d replicate x %d shard x %d tensor; %lld micro-batch%s of "
             "%lld; recompute %s; offload %s",
             run->job.self->size, run->job.self->size == 1 ? "" : "s", mesh->replicate, mesh->shard,
             mesh->tensor, (long long)trainer->micro_batches,
             trainer->micro_batches == 1 ? "" : "es", (long long)options->micro_batch,
             option_choice("recompute", options->recompute).text,
             option_choice("offload", options->offload).text);
    log_info("memory: %s on the device and %s on the host, a rank",
             figure_bytes(memory_use_total(&trainer->arena.use, MEMORY_DEVICE)).text,
             figure_bytes(memory_use_total(&trainer->arena.use, MEMORY_HOST)).text);
    if (run->given->save_mode == AUTO && options->save_mode == SAVE_SYNC)
        log_info("save mode: sync, because a snapshot does not fit in host memory");
    if (options->seq_len > config->max_positions)
        log_warning("--seq-len %lld is beyond the model's max_position_embeddings, %lld",
                    (long long)options->seq_len, (long long)config->max_positions);
    if (!run_is_finished(run))
        run_warn_of_sizes(run);
}

/* One more than is kept exists while it is being written. */
static void check_disk(const Run *run, int present) {
    const Options *options = &run->options;
    int64_t one =
        plan_checkpoint_bytes(&(TrainerConfig){.options = options, .table = &run->source.table});
    int64_t more = max64(1, options->keep + 1 - present),
            free_bytes = path_free_bytes(run->folder.checkpoints.text);
    if (options->save_mode != SAVE_OFF && free_bytes >= 0 && free_bytes / more < one)
        log_warning("the disk of %s has %s free, too little for %lld more checkpoints of up to %s; "
                    "free some, lower --keep, or use --checkpoint-dir",
                    run->folder.checkpoints.text, figure_bytes(free_bytes).text, (long long)more,
                    figure_bytes(one).text);
}

/* The last step that this folder's own history shares with the state in memory; -1 for none. */
static int64_t shared_history(const Run *run) {
    Path own = catalog_path(run->folder.checkpoints.text, run->progress.step);
    const char *loaded = run->checkpoint.folder.text;
    bool is_own = strcmp(own.text, loaded) == 0 || path_is_same(own.text, loaded);
    return run->resumed && is_own ? run->progress.step : -1;
}

static RunFacts facts_of(Run *run) {
    Device *device = run->job.device;
    DeviceInfo info;
    device->backend->describe(device, &info);
    return (RunFacts){.options = &run->options,
                      .config = &run->source.config,
                      .ranks = run->job.self->size,
                      .parameters = tensor_table_parameters(&run->source.table),
                      .device_bytes = memory_use_total(&run->trainer.arena.use, MEMORY_DEVICE),
                      .peak_flops =
                          run->options.precision == DTYPE_BF16 ? gpu_peak_flops(info.name) : 0};
}

static MetricsStart metrics_start_of(const Run *run, int64_t shared) {
    const Phase *phase = progress_phase(&run->progress);
    int64_t step = run->progress.step;
    return (MetricsStart){.folder = run->folder.path.text,
                          .kept_step = shared,
                          .kept_tokens = phase_tokens(phase, step + 1),
                          .launch = {.launched = clock_wall() - (clock_now() - run->launched),
                                     .step = step,
                                     .samples = phase_samples(phase, step + 1),
                                     .micro_batches = run->trainer.micro_batches}};
}

/* Later steps must not have to beat one that cannot be had. */
static Status forget_lost_best(Run *run) {
    int64_t *step = &run->progress.record.best_step;
    if (run->job.self->rank == 0 && run->options.keep_best && *step > 0 &&
        !path_exists(catalog_path(run->folder.checkpoints.text, *step).text)) {
        log_warning("the best step so far, %lld, has no checkpoint here; --keep-best starts again",
                    (long long)*step);
        *step = 0;
    }
    return agree_broadcast(run->job.control, "the best step", step, sizeof *step);
}

static Status take_over(Run *run) {
    const char *checkpoints = run->folder.checkpoints.text;
    int64_t shared = shared_history(run);
    TRY(run_folder_claim(&run->folder));
    Catalog catalog = {0};
    if (path_exists(checkpoints)) {
        TRY(catalog_tidy(checkpoints));
        TRY(catalog_set_aside(checkpoints, shared));
        TRY(catalog_list(checkpoints, &catalog));
        free(catalog.steps);
        if (run->options.keep_best)
            TRY(catalog_mark_best(checkpoints, run->progress.record.best_step));
    }
    RunFacts facts = facts_of(run);
    MetricsStart start = metrics_start_of(run, shared);
    TRY(metrics_open(&run->metrics, &facts, &start));
    if (run_is_finished(run) && shared >= 0)
        return OK;
    metrics_begin(&run->metrics, &start);
    check_disk(run, catalog.count);
    /* What depends on the hosts stays as it was given, so that the file serves on others. */
    Options saved = run->options;
    saved.shard = run->given->shard;
    saved.save_mode = run->given->save_mode;
    TRY(options_write_yaml(&saved, path_join(run->folder.path.text, "config.yaml").text));
    run_folder_set_status(&run->folder, "running", run->progress.step, run->options.steps, NULL);
    return OK;
}

static void record_failure(void *context, const char *cause) {
    Run *run = context;
    run_folder_set_status(&run->folder, "failed", run->reported, run->options.steps, cause);
}

Status run_begin(Run *run) {
    Trainer *trainer = &run->trainer;
    describe(run);
    run->reported = run->progress.step;
    run->profile.timeline = &trainer->timeline;
    run->profile.control = run->job.control;
    if (run->job.self->rank == 0)
        TRY(take_over(run));
    TRY(forget_lost_best(run));
    /* A fresh run has nothing to lose yet, and a resumed one's state is in this folder already. */
    int64_t safe_step = !run->resumed ? 0 : shared_history(run);
    TRY(agree_broadcast(run->job.control, "the run's folder", &safe_step, sizeof safe_step));
    trainer->saver.saved_step = safe_step;
    control_on_failure(run->job.control, record_failure, run);

    checkpoint_close(&run->checkpoint);
    source_close_weights(&run->source);
    if (run->job.self->rank == 0)
        TRY(exporter_start(&run->exporter, &run->options, run->folder.checkpoints.text));
    LoaderSettings settings = trainer_loader_settings(trainer, progress_phase(&run->progress),
                                                      run->progress.step + 1, run->options.steps);
    return loader_start(run->inputs.rows, &settings, &run->loader);
}
