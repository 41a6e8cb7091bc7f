#include "engine/run/votes.h"

#include "base/clock.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

static const char TAG[] = "the next micro-batch";

Votes votes_open(Run *run) {
    return (Votes){.run = run,
                   .first_step = run->progress->step + 1,
                   .stop_delay = stop_vote_delay(&run->trainer.actions.pipeline),
                   .last_save = clock_now()};
}

static int64_t steps_under_way(const Run *run) {
    Device *device = run->job->device;
    int64_t ended = run->reported;
    while (ended < run->progress->step &&
           device->backend->event_done(device, trainer_step_end(&run->trainer, ended + 1), 0))
        ended++;
    return run->progress->step - ended;
}

static bool has_trained(const Votes *votes) {
    return votes->run->progress->step >= votes->first_step;
}

static Status check_before_voting(Votes *votes) {
    Run *run = votes->run;
    /* Another rank may be waiting for a collective that this one failed to queue, and never vote.
     */
    TRY(device_check(run->job->device));
    deadline_review(&run->deadline, &run->trainer, has_trained(votes), votes->stop_delay);
    return run->job->self->rank == 0 ? run_folder_check(&run->start->folder) : OK;
}

/* Rank 0 alone watches these. */
static void heed_clock_and_files(Votes *votes) {
    Run *run = votes->run;
    const RunConfig *config = run->config;
    double now = clock_now();
    if (config->stop.max_runtime > 0 && now - run->launched >= config->stop.max_runtime)
        votes->stop = STOP_RUNTIME;
    if (run_folder_has_request(&run->start->folder, STOP_FILE))
        votes->stop = STOP_REQUESTED;
    votes->save |=
        config->save.every_seconds > 0 && now - votes->last_save >= config->save.every_seconds;
    votes->save |= run_folder_take_request(&run->start->folder, SAVE_FILE);
}

Status votes_count(Votes *votes) {
    Run *run = votes->run;
    TRY(check_before_voting(votes));
    votes->save |= has_trained(votes) && deadline_wants_save(&run->deadline, &run->trainer);
    votes->signal = max64(votes->signal, signals_received());
    if (run->job->self->rank == 0)
        heed_clock_and_files(votes);
    int64_t values[] = {votes->signal, votes->stop, votes->save, steps_under_way(run)};
    TRY(agree_on_maximum(run->job->control, TAG, values, COUNT_OF(values)));
    votes->signal = values[0];
    votes->stop = values[1];
    votes->save = values[2];
    votes->ended = run->progress->step - values[3];
    return OK;
}

static StopVote begin_in_step(const Run *run) {
    StepSize size = phase_step_size(progress_phase(run->progress), run->progress->step + 1);
    return stop_vote_begin(run->job->control, TAG, &run->trainer.actions.pipeline,
                           trainer_micro_batches(&run->trainer, size.samples));
}

Status votes_before_micro_batch(Votes *votes, int64_t micro_batch) {
    if (micro_batch == 0)
        votes->in_step = begin_in_step(votes->run);
    if (micro_batch == 0 || !run_has_pipeline(votes->run))
        return votes_count(votes);
    TRY(check_before_voting(votes));
    return stop_vote_take(&votes->in_step, micro_batch, &votes->signal);
}

/* A stop that was asked for during the step stands beside the signal. */
Status votes_after_stop(Votes *votes) {
    if (!run_has_pipeline(votes->run))
        return OK;
    TRY(stop_vote_end(&votes->in_step));
    return votes_count(votes);
}
