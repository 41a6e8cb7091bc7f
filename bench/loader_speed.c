/* loader_speed DATA: the seconds to open DATA, and the tokens a second that one loader thread then
 * delivers, shuffled, in micro-batches of 8 × 1024. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "data/sampling/loader.h"

enum { ROWS = 8, SEQ_LEN = 1024, VOCABULARY = 1 << 16 };
static const double SECONDS = 2;

static Status drain(Rows *rows) {
    PhaseSource source = {.rows = rows->count, .weight = 1};
    Phase phase = {.first_step = 1,
                   .seq_len = SEQ_LEN,
                   .global_batch = ROWS,
                   .shuffle = true,
                   .sources = &source,
                   .source_count = 1};
    phase_weigh(&phase);
    Loader *loader;
    TRY(loader_start(rows,
                     &(LoaderSettings){.phase = &phase,
                                       .first_step = 1,
                                       .last_step = INT32_MAX,
                                       .format.samples = ROWS,
                                       .ranks = 1,
                                       .timeout = 60},
                     &loader));
    int32_t *batch = NEW(int32_t, batch_elements(&(BatchFormat){.samples = ROWS}, SEQ_LEN));
    Status status = OK;
    double start = clock_now(), tokens = 0;
    for (LoadedBatch loaded = {0}; status == OK && clock_now() - start < SECONDS;
         tokens += ROWS * (double)loaded.seq_len)
        status = loader_next(loader, batch, &loaded);
    printf("%.0f\n", tokens / (clock_now() - start));
    loader_stop(loader);
    free(batch);
    return status;
}

int main(int count, char **arguments) {
    Dataset dataset = {0};
    Rows rows = {0};
    double start = clock_now();
    Status status;
    TRY_OR_DONE(count == 2 ? OK : fail(ERROR_INPUT, "usage: loader_speed DATA"));
    TRY_OR_DONE(dataset_open(arguments[1], (TokenHints){VOCABULARY, .narrow = true}, (Reading){0},
                             &dataset));
    TRY_OR_DONE(rows_open(&dataset, &(RowSettings){SEQ_LEN, 0, 1, dataset.masked, false}, &rows));
    printf("%f\n", clock_now() - start);
    status = drain(&rows);
done:
    if (status != OK)
        log_error(error_message());
    rows_close(&rows);
    dataset_close(&dataset);
    return error_exit_status(status);
}
