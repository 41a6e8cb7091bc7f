/* From the flags to a loaded trainer. */
#include "engine/run/run.h"
#include "base/clock.h"
#include "base/log.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

/* The same command on the same ranks resolves `auto` as it did, so that the bits repeat. */
static void recall_layout(const Run *run, Options *options) {
    static const char *const names[] = {"shard", "micro-batch", "recompute"};
    const json_t *manifest = run->checkpoint.manifest,
                 *saved = json_object_get(manifest, "settings");
    const json_t *layout = json_object_get(manifest, "layout");
    if (json_integer_value(json_object_get(layout, "ranks")) != run->job.self->size ||
        json_integer_value(json_object_get(layout, "tensor")) != options->tensor_parallel ||
        json_integer_value(json_object_get(saved, "seq-len")) != options->seq_len ||
        json_integer_value(json_object_get(saved, "global-batch")) != options->global_batch)
        return;
    for (int i = 0; i < COUNT_OF(names); i++) {
        const Option *option;
        const json_t *value = json_object_get(saved, names[i]);
        if (option_find(COMMAND_TRAIN, names[i], &option) == OK &&
            *(int64_t *)((char *)options + option->offset) == AUTO)
            (void)option_set(option,
                             json_is_string(value)
                                 ? json_string_value(value)
                                 : path_format("%lld", (long long)json_integer_value(value)).text,
                             options);
    }
}

static TrainerConfig blueprint_of(const Run *run, const Options *options) {
    return (TrainerConfig){options,
                           &run->source.config,
                           &run->source.table,
                           run->job.backend,
                           run->job.settings,
                           run->job.self->size,
                           .document_mask = run->inputs.document_mask,
                           .evaluation_mask = evaluator_masks_documents(&run->evaluator)};
}

static Status choose_layout(Run *run, Budget budget) {
    Options *options = &run->options, recalled = *options;
    PlanRequest request = {blueprint_of(run, &recalled), run->job.self->local_size,
                           budget_within_options(budget, options)};
    Plan plan = {0};
    if (run->job.self->rank == 0) {
        recall_layout(run, &recalled);
        if (planner_check(&request.blueprint) == OK)
            planner_choose(&request, &plan);
        request.blueprint.options = options;
        if (!plan.fits)
            planner_choose(&request, &plan);
        if (!plan.fits)
            return planner_refuse(&request, &plan);
        TRY(planner_check_backend(&request, &plan));
    }
    return job_share_layout(&run->job, &plan, options);
}

static Status build_trainer(Run *run) {
    Trainer *trainer = &run->trainer;
    Device *device = run->job.device;
    TrainerConfig blueprint = blueprint_of(run, &run->options);
    control_mark(run->job.control, run->progress.step, "reserving memory");
    trainer_lay_out(trainer, &blueprint, run->job.self->rank, device);
    run->laid_out = true;
    return trainer_prepare(trainer, run->job.control, run->progress.step);
}

static Status fill_state(Run *run) {
    State *state = &run->trainer.state;
    TRY(state_clear(state));
    if (!run->resumed) {
        run->source.seed = (uint64_t)run->options.seed;
        return state_fill(state, 1, source_read, &run->source);
    }
    TRY(checkpoint_index(&run->checkpoint, state->settings.threads));
    bool moments = !(run->branching && run->given->reset & RESET_OPTIMIZER);
    return state_fill(state, moments ? STATE_KIND_COUNT : 1, checkpoint_read, &run->checkpoint);
}

/* Everything that depends on which checkpoint it is. `damage` is set, on all ranks, if it is not
 * sound. */
static Status try_start(Run *run, Budget budget, Failure *damage) {
    TRY(run_settle(run));
    TRY(profile_choose(&run->profile, &run->options));
    TRY(run_carry_tokenizer(run, damage));
    if (damage->status != OK)
        return OK;
    TrainerConfig blueprint = blueprint_of(run, &run->options);
    TRY(planner_check(&blueprint));
    TRY(job_check_ranks_agree(&run->job, &blueprint,
                              inputs_fingerprint(&run->inputs) ^ run->progress.record.fingerprint));
    if (!run->resumed)
        TRY(source_open_weights(&run->source, trainer_file_threads(&run->job.settings)));
    if (!run->resumed && run->job.self->rank == 0)
        TRY(run_origin_of(&run->source, &run->progress.origin));
    TRY(choose_layout(run, budget));
    TRY(build_trainer(run));

    control_mark(run->job.control, run->progress.step, "loading");
    double start = clock_now();
    Status status = fill_state(run);
    if (status != OK && (status != ERROR_INPUT || !run->resumed))
        return status;
    TRY(agree_on_outcome(run->job.control, "loading", status, damage));
    if (damage->status == OK && run->resumed)
        log_info("weights: resumed from %s at step %lld, read in %.3f s",
                 run->checkpoint.folder.text, (long long)run->progress.step, clock_now() - start);
    else if (damage->status == OK && run->source.kind == SOURCE_FRESH)
        log_info("weights: fresh, from seed %lld", (long long)run->options.seed);
    else if (damage->status == OK)
        log_info("weights: loaded from %s", run->source.where.text);
    return optimizer_start(&run->trainer.optimizer, &run->progress.counts);
}

static void drop_trainer(Run *run) {
    if (run->laid_out)
        trainer_free(&run->trainer);
    run->laid_out = false;
}

Status run_setup(Run *run) {
    TRY(job_start(run->given, &run->job));
    signals_catch();
    TRY(settings_check(run->given));
    TRY(run_folder_locate(run->given, &run->folder));
    if (run->job.self->rank == 0) {
        TRY(run_folder_lock(&run->folder));
        TRY(exporter_check_place(run->given));
    }
    TRY(run_find_checkpoint(run, -1));
    TRY(run_open_model(run));
    TRY(run_open_data(run));
    TRY(job_open_device(&run->job));
    Budget budget;
    TRY(job_budget(&run->job, &budget));
    for (;;) {
        Failure damage = {0};
        TRY(try_start(run, budget, &damage));
        if (damage.status == OK)
            return OK;
        log_warning("skipping %s: %s", run->checkpoint.folder.text, damage.message);
        drop_trainer(run);
        TRY(run_find_checkpoint(run, run->checkpoint.step));
    }
}

void run_close(Run *run) {
    loader_stop(run->loader);
    drop_trainer(run);
    exporter_close(&run->exporter);
    job_close(&run->job);
    metrics_close(&run->metrics);
    profile_close(&run->profile);
    progress_free(&run->progress);
    saved_tokenizer_free(&run->tokenizer);
    checkpoint_close(&run->checkpoint);
    evaluator_close(&run->evaluator);
    inputs_close(&run->inputs);
    source_close(&run->source);
    run_folder_close(&run->folder);
}
