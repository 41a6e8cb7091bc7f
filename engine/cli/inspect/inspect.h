/* The kinds of thing that `inspect` shows. Each builds one JSON report, and prints that or a
 * reading of it. */
#pragma once

#include "engine/cli/options/options.h"

/* Also of one checkpoint. */
Status inspect_run(const Options *options, const char *path, int *exit_status);
Status inspect_model(const Options *options, const char *path);
Status inspect_data(const Options *options, const char *path);
/* The samples of --step. */
Status inspect_step(const Options *options, const char *path);

/* A report's values; 0 and "" where they are missing. */
long long report_number(const json_t *object, const char *key);
const char *report_text(const json_t *object, const char *key);
/* Prints it as --json says, and releases it. */
void report_print(const Options *options, json_t *report, void (*print_text)(const json_t *report));
