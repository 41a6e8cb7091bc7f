/* A command's result as one JSON report, which is printed as it is or as a reading of it. */
#pragma once

#include "engine/cli/options/options.h"

/* A report's values; 0 and "" where they are missing. */
long long report_number(const json_t *object, const char *key);
const char *report_text(const json_t *object, const char *key);
/* Prints it as --json says, and releases it. */
void report_print(const Options *options, json_t *report, void (*print_text)(const json_t *report));
/* Prints it to standard output, and releases it. */
void report_print_json(json_t *report);
