/* metrics.jsonl: a line for each step, once. */
#pragma once

#include "engine/telemetry/journal.h"
#include "engine/telemetry/report.h"

#define METRICS_FILE "metrics.jsonl"

/* Drops the lines past `step`, and appends from there. */
Status lines_open(Journal *lines, const char *run, int64_t step);
void lines_add(Journal *lines, int64_t step, const Values *values);
