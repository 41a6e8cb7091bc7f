#include "checkpoint/sharded/saver.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/sharded/manifest.h"
#include "shard/cluster/agreement.h"

#define TAG "a checkpoint"

/* What torchrun and Slurm leave between SIGTERM and SIGKILL. */
static const double GRACE_SECONDS = 30;

void saver_lay_out(Saver *saver, const ParamGroup *groups, int group_count, bool background,
                   Arena *arena) {
    *saver = (Saver){.background = background, .saved_step = -1};
    shard_output_lay_out(&saver->output, groups, group_count, background, arena);
}

void saver_free(Saver *saver) {
    if (saver->in_flight)
        pthread_join(saver->thread, NULL);
    saver->in_flight = false;
    shard_output_free(&saver->output);
    json_decref(saver->request.description);
    saver->request.description = NULL;
}

static Status begin(const SaveRequest *request, int ranks) {
    TRY(request->permit(request->context));
    return catalog_begin(request->folder.text, request->step, ranks);
}

static Status commit(const Saver *saver, const char *partial, const ShardSummary *shards,
                     int count) {
    const SaveRequest *request = &saver->request;
    TRY(request->permit(request->context));
    TRY(request->secure(request->context));
    TRY(saved_tokenizer_save(request->tokenizer, partial, request->description));
    TRY(saved_carried_save(request->carried, partial, request->description));
    TRY(request->permit(request->context)); /* in a bucket, the manifest commits */
    TRY(manifest_write(partial, request->description, saver->output.groups, shards, count));
    TRY(folder_sync(partial));
    TRY(request->permit(request->context));
    return catalog_commit(request->folder.text, request->step);
}

static void report(const Saver *saver, const ShardSummary *shards, int count) {
    const SaveRequest *request = &saver->request;
    int64_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += shards[i].bytes;
    double seconds = clock_now() - saver->started;
    log_info("saved %s: %s in %.3f s, of which training waited %.3f s",
             catalog_path(request->folder.text, request->step).text, figure_bytes(bytes).text,
             seconds, saver->background ? saver->stall : seconds);
    if (seconds > GRACE_SECONDS)
        log_warning("that save took longer than the %g s that launchers allow after SIGTERM; ask "
                    "for an earlier "
                    "signal (sbatch --signal=USR1@%.0f) or use --max-runtime",
                    GRACE_SECONDS, 2 * seconds);
}

/* Each stage ends with all ranks knowing whether it worked everywhere. */
static Status run_stages(Saver *saver, const char *partial, ShardSummary *shards) {
    Control *control = saver->control;
    const Membership *self = control_membership(control);
    Failure *outcome = &saver->outcome;
    TRY(agree_on_outcome(control, TAG, self->rank == 0 ? begin(&saver->request, self->size) : OK,
                         outcome));
    if (outcome->status != OK)
        return OK;

    ShardSummary mine = {0};
    Status written = shard_output_write(
        &saver->output, path_format("%s/" SHARD_NAME, partial, self->rank).text, &mine);
    TRY(agree_on_outcome(control, TAG, written, outcome));
    if (outcome->status != OK)
        return OK;

    TRY(agree_gather(control, TAG, &mine, sizeof mine, shards));
    return agree_on_outcome(
        control, TAG, self->rank == 0 ? commit(saver, partial, shards, self->size) : OK, outcome);
}

static void *run_save(void *argument) {
    Saver *saver = argument;
    const SaveRequest *request = &saver->request;
    const Membership *self = control_membership(saver->control);
    Path partial = catalog_partial_path(request->folder.text, request->step);
    ShardSummary *shards = NEW(ShardSummary, self->size);
    failure_keep(&saver->job_failure, run_stages(saver, partial.text, shards));
    if (saver->job_failure.status == OK && saver->outcome.status == OK) {
        saver->saved_step = request->step;
        saver->failures_in_a_row = 0;
        report(saver, shards, self->size);
        if (self->rank == 0)
            request->committed(request->context, request->step);
    } else if (saver->job_failure.status == OK) {
        log_warning("the checkpoint of step %lld was not saved, and the earlier ones stand: %s",
                    (long long)request->step, saver->outcome.message);
        if (self->rank == 0 && !path_is_url(partial.text) &&
            request->permit(request->context) == OK)
            (void)path_remove(partial.text); /* frees the disk; in a bucket, the next save does */
        saver->failures_in_a_row++;
    }
    free(shards);
    saver->ended = clock_now();
    return NULL;
}

Status saver_wait(Saver *saver) {
    if (saver->in_flight)
        pthread_join(saver->thread, NULL);
    saver->in_flight = false;
    return failure_raise(&saver->job_failure);
}

Status saver_start(Saver *saver, Control *control, const SaveRequest *request) {
    Status status = saver_wait(saver);
    json_decref(saver->request.description);
    saver->request = *request;
    TRY(status);
    saver->control = control;
    saver->started = clock_now();
    TRY(shard_output_begin(&saver->output));
    saver->stall = clock_now() - saver->started;
    saver->in_flight =
        saver->background && pthread_create(&saver->thread, NULL, run_save, saver) == 0;
    if (saver->in_flight)
        return OK;
    run_save(saver);
    return failure_raise(&saver->job_failure);
}
