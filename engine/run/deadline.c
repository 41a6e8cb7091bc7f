#include "engine/run/deadline.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

/* For the hosts' clocks, the exit and the script that queues the job again. */
static const double SLACK_SECONDS = 60, SLACK_SHARE = 0.2;
/* After a vote the host queues one more, and the device may be two behind it. */
static const double MICRO_BATCHES_TO_STOP = 3;
/* One may just have begun, the last follows it, and each may take half as long again. */
static const double SAVES_TO_STOP = 3;
/* How fast a slow step is forgotten, such as the first with its autotuning. */
static const double STEP_MEMORY = 0.9;
/* Until a save has been measured: a busy network disk, or a bucket. A guess must leave time to
 * train, so it takes no more than a share of the job. */
static const double GUESSED_RANK_RATE = 50e6, GUESSED_JOB_RATE = 1e9, GUESS_SHARE = 0.4;
/* The guess may be far off, so a save is timed once half of the job, or this much, is left. */
static const double TRIAL_SECONDS = 600;

static double slack(const Deadline *deadline) {
    return fmin(SLACK_SECONDS, SLACK_SHARE * deadline->duration);
}

/* A job that is alive after its end has had its limit raised, which the variable does not follow.
 * To stop then would be to queue again and again without a step. */
static double seconds_left(void) {
    const char *text = getenv("SLURM_JOB_END_TIME");
    if (!text || !*text)
        return 0;
    char *rest;
    double left = (double)strtoll(text, &rest, 10) - clock_wall();
    if (!*rest && left > 0)
        return left;
    log_warning("SLURM_JOB_END_TIME is '%s', which is %s, so the run will not stop for it; "
                "--max-runtime sets a limit",
                text, *rest ? "not a time in seconds since 1970" : "in the past");
    return 0;
}

Status deadline_open(Deadline *deadline, Job *job, bool wanted) {
    double left = wanted ? seconds_left() : 0;
    *deadline = (Deadline){.end = left > 0 ? clock_now() + left : 0, .duration = left};
    int64_t applies = left > 0;
    if (applies) {
        signals_set_alarm(deadline->end - slack(deadline));
        log_info("deadline: Slurm ends this job in %s; the run will save and stop before that",
                 figure_seconds(left).text);
    }
    TRY(agree_on_maximum(job->control, "the deadline", &applies, 1));
    deadline->applies = applies;
    return OK;
}

void deadline_note_step(Deadline *deadline, double seconds, int64_t micro_batches) {
    deadline->micro_batch_seconds =
        fmax(seconds / (double)micro_batches, STEP_MEMORY * deadline->micro_batch_seconds);
}

static double guess_saving(const Deadline *deadline, const TrainerConfig *config) {
    double rate = fmin(GUESSED_RANK_RATE * config->ranks, GUESSED_JOB_RATE);
    return fmin(SAVES_TO_STOP * (double)plan_checkpoint_bytes(config) / rate,
                GUESS_SHARE * deadline->duration);
}

static double time_for_saving(Deadline *deadline, const Trainer *trainer) {
    const Saver *saver = &trainer->saver;
    double ended = saver->ended, so_far = 0;
    if (ended < saver->started)
        so_far = clock_now() - saver->started;
    else
        deadline->save_seconds = fmax(deadline->save_seconds, ended - saver->started);
    return fmax(SAVES_TO_STOP * fmax(deadline->save_seconds, so_far),
                deadline->save_seconds > 0 ? 0 : guess_saving(deadline, &trainer->config));
}

void deadline_review(Deadline *deadline, const Trainer *trainer, bool trained, int64_t stop_delay) {
    if (deadline->end <= 0)
        return;
    double micro_batches = MICRO_BATCHES_TO_STOP + (double)stop_delay;
    signals_set_alarm(deadline->end - slack(deadline) -
                      (trained ? time_for_saving(deadline, trainer) : 0) -
                      micro_batches * deadline->micro_batch_seconds);
}

bool deadline_wants_save(const Deadline *deadline, const Trainer *trainer) {
    return deadline->end > 0 && trainer->saver.started == 0 &&
           deadline->end - clock_now() < fmax(TRIAL_SECONDS, deadline->duration / 2);
}
