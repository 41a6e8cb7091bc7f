/* metrics.jsonl: a line for each step, once. */
#pragma once

#include "engine/telemetry/journal.h"
#include "engine/telemetry/report.h"

#define METRICS_FILE "metrics.jsonl"

/* Moves the lines past `step`, if there are any, to the new file `aside`, and appends from there.
 */
Status lines_open(Journal *lines, const char *run, int64_t step, const char *aside);
void lines_add(Journal *lines, int64_t step, const Values *values);
/* Adds values to the last line, if that is of `step` and does not have them. */
void lines_amend(Journal *lines, int64_t step, const Values *values);
