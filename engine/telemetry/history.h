/* A run's progress as metrics.jsonl tells it, for `inspect`. */
#pragma once

#include "base/json.h"

/* The last step with its loss, speed and scores, and `curve`: [step, mean loss] pairs over equal
 * stretches of the run. With a run of `steps` not yet over, also `seconds_left`. NULL if there is
 * no line; a damaged one is passed over. */
json_t *history_read(const char *run, int64_t steps);
void history_print(const json_t *history);
