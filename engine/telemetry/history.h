/* A run's progress as metrics.jsonl tells it, for `inspect`. */
#pragma once

#include "base/json.h"

/* The first validation set's losses, up to a step. NaN is a loss that is not known. */
typedef struct {
    int64_t step, best_step;
    double initial, best;
} EvalLosses;

/* The last step with its loss, speed and scores, and `curve`: [step, mean loss] pairs over equal
 * stretches of the run. With a run of `steps` not yet over, also `seconds_left`. NULL if there is
 * no line; a damaged one is passed over. Brings `losses` up to date from the lines past its step.
 */
json_t *history_read(const char *run, int64_t steps, EvalLosses *losses);

/* These print nothing of a NULL history. */
void history_print_step(const json_t *history);
void history_print_scores(const json_t *history);
void history_print_curve(const json_t *history, int rows);
