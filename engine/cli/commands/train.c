#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "engine/cli/commands/commands.h"
#include "engine/run/run.h"

Status command_train(const Options *options, int *exit_status) {
    Run *run = NEW(Run, 1);
    run->given = options;
    run->launched = clock_now();
    int ending = 0;
    Status status = run_setup(run);
    if (status == OK)
        status = run_begin(run);
    if (status == OK)
        status = run_loop(run, &ending);
    Failure outcome = {0};
    failure_keep(&outcome, job_conclude(&run->job, status));
    int64_t exported = options->export_best ? run->progress.record.best_step : run->progress.step;
    if (outcome.status == OK)
        failure_keep(&outcome,
                     exporter_finish(&run->exporter, exported, run_is_finished(run), &ending));
    run_close(run);
    free(run);
    if (outcome.status == OK)
        *exit_status = ending;
    return failure_raise(&outcome);
}
